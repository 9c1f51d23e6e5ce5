from importlib.util import find_spec

if not (find_spec("torch") and find_spec("torch_mlir")):
    collect_ignore_glob = ["test_*.py"]
