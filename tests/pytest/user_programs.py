"""Small programs for the tests of the command line and of the Python API."""

import numpy as np

LAYER = """func.func @main(%x: tensor<5x7xf32>, %weight: tensor<7x3xf32>) -> tensor<5x3xf32> {
  %zero = arith.constant dense<0.0> : tensor<5x3xf32>
  %product = linalg.matmul ins(%x, %weight : tensor<5x7xf32>, tensor<7x3xf32>) outs(%zero : tensor<5x3xf32>) -> tensor<5x3xf32>
  %y = arith.subf %zero, %product : tensor<5x3xf32>
  return %y : tensor<5x3xf32>
}
"""
LAYER_PLAN = """grid = { tp = 2 }

[arguments]
weight = ["tp"]
"""
X = np.arange(35, dtype=np.float32).reshape(5, 7) - 9
WEIGHT = np.arange(21, dtype=np.float32).reshape(7, 3) % 5
Y = -(X @ WEIGHT)

LOOKUP = """func.func @main(%ids: tensor<40xi32>, %table: tensor<3xf32>) -> tensor<40xf32> {
  %out = tensor.empty() : tensor<40xf32>
  %rows = linalg.map ins(%ids : tensor<40xi32>) outs(%out : tensor<40xf32>) (%id: i32, %unused: f32) {
    %at = arith.index_cast %id : i32 to index
    %row = tensor.extract %table[%at] : tensor<3xf32>
    linalg.yield %row : f32
  }
  return %rows : tensor<40xf32>
}
"""
LOOKUP_PLAN = 'grid = { dp = 2 }\n[arguments]\nids = ["dp"]\n'
