builtin.module {
  func.func @main(%x: tensor<2x2xf32>, %w: tensor<2x2xf32>, %rows: tensor<2x1xi32>) -> tensor<4x2xf32> {
    %0 = "mpi.comm.size"() : () -> i32
    %1 = arith.index_cast %0 : i32 to index
    %2 = arith.constant 2 : index
    %3 = arith.cmpi eq, %1, %2 : index
    cf.assert %3, "the number of ranks does not fit @grid, of shape 2"
    %4 = "mpi.comm.rank"() : () -> i32
    %5 = arith.index_cast %4 : i32 to index
    %6 = "mpi.subarrays"(%2) <{dims = 2 : i64}> ({
    ^bb0(%7: index):
      %8 = arith.constant 0 : index
      %9 = arith.constant 1 : index
      "mpi.yield"(%7, %7, %8, %9, %2) : (index, index, index, index, index) -> ()
    }) : (index) -> !mpi.subarrays
    %10 = arith.constant 0 : index
    %11 = arith.constant 1 : index
    %12 = "mpi.comm.create_group"(%10, %2, %11) : (index, index, index) -> !mpi.comm
    %13 = "mpi.subarrays"(%2) <{dims = 2 : i64}> ({
    ^bb0(%14: index):
      %15 = arith.muli %14, %2 : index
      %16 = arith.addi %14, %11 : index
      %17 = arith.muli %16, %2 : index
      %18 = arith.subi %17, %15 : index
      "mpi.yield"(%14, %15, %10, %18, %2) : (index, index, index, index, index) -> ()
    }) : (index) -> !mpi.subarrays
    %19 = arith.constant dense<[1, 2]> : tensor<2xindex>
    %20 = tensor.extract %19[%5] : tensor<2xindex>
    %21 = arith.constant 2 : index
    %22 = arith.muli %5, %21 : index
    %23 = arith.maxsi %20, %22 : index
    %24 = arith.constant 1 : index
    %25 = arith.addi %5, %24 : index
    %26 = arith.muli %25, %21 : index
    %27 = arith.minsi %23, %26 : index
    %28 = arith.subi %27, %22 : index
    %first = tensor.extract_slice %x[%28, 0] [1, 2] [1, 1] : tensor<2x2xf32> to tensor<1x2xf32>
    %zero = arith.constant dense<0.000000e+00> : tensor<2x2xf32>
    %sum = linalg.matmul indexing_maps = [affine_map<(d0, d1, d2) -> (d2, d0)>, affine_map<(d0, d1, d2) -> (d2, d1)>, affine_map<(d0, d1, d2) -> (d0, d1)>] ins(%x, %w : tensor<2x2xf32>, tensor<2x2xf32>) outs(%zero : tensor<2x2xf32>) -> tensor<2x2xf32>
    %29 = memref.alloc() : memref<1x2xf32>
    %30 = bufferization.to_buffer %sum read_only : tensor<2x2xf32> to memref<2x2xf32>
    "mpi.reduce_scatter"(%12, %30, %29, %6) <{operationtype = !mpi.operation<"MPI_SUM">}> : (!mpi.comm, memref<2x2xf32>, memref<1x2xf32>, !mpi.subarrays) -> ()
    %31 = bufferization.to_tensor %29 restrict writable : memref<1x2xf32> to tensor<1x2xf32>
    %32 = tensor.empty() : tensor<1x2xf32>
    %updates = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%first, %31 : tensor<1x2xf32>, tensor<1x2xf32>) outs(%32 : tensor<1x2xf32>) {
    ^bb0(%33: f32, %34: f32, %35: f32):
      %36 = arith.addf %33, %34 : f32
      linalg.yield %36 : f32
    } -> tensor<1x2xf32>
    %37 = memref.alloc() : memref<2x2xf32>
    %38 = bufferization.to_buffer %updates read_only : tensor<1x2xf32> to memref<1x2xf32>
    "mpi.allgatherv"(%12, %38, %37, %6) : (!mpi.comm, memref<1x2xf32>, memref<2x2xf32>, !mpi.subarrays) -> ()
    %39 = bufferization.to_tensor %37 restrict writable : memref<2x2xf32> to tensor<2x2xf32>
    %40 = memref.alloc() : memref<4x2xf32>
    %41 = bufferization.to_buffer %x read_only : tensor<2x2xf32> to memref<2x2xf32>
    "mpi.allgatherv"(%12, %41, %40, %13) : (!mpi.comm, memref<2x2xf32>, memref<4x2xf32>, !mpi.subarrays) -> ()
    %42 = bufferization.to_tensor %40 restrict writable : memref<4x2xf32> to tensor<4x2xf32>
    %y = tm_tensor.scatter {dimension_map = array<i64: 0>} unique_indices() ins(%39, %rows : tensor<2x2xf32>, tensor<2x1xi32>) outs(%42 : tensor<4x2xf32>) {
    ^bb0(%new: f32, %old: f32):
      tm_tensor.yield %new : f32
    } -> tensor<4x2xf32>
    func.return %y : tensor<4x2xf32>
  }
}
// -----
"builtin.module"() ({
  "func.func"() <{sym_name = "main", function_type = (tensor<2x2xf32>, tensor<2x2xf32>, tensor<2x1xi32>) -> tensor<4x2xf32>}> ({
  ^bb0(%x: tensor<2x2xf32>, %w: tensor<2x2xf32>, %rows: tensor<2x1xi32>):
    %0 = "mpi.comm.size"() : () -> i32
    %1 = "arith.index_cast"(%0) : (i32) -> index
    %2 = "arith.constant"() <{value = 2 : index}> : () -> index
    %3 = "arith.cmpi"(%1, %2) <{predicate = 0 : i64}> : (index, index) -> i1
    "cf.assert"(%3) <{msg = "the number of ranks does not fit @grid, of shape 2"}> : (i1) -> ()
    %4 = "mpi.comm.rank"() : () -> i32
    %5 = "arith.index_cast"(%4) : (i32) -> index
    %6 = "mpi.subarrays"(%2) <{dims = 2 : i64}> ({
    ^bb0(%7: index):
      %8 = "arith.constant"() <{value = 0 : index}> : () -> index
      %9 = "arith.constant"() <{value = 1 : index}> : () -> index
      "mpi.yield"(%7, %7, %8, %9, %2) : (index, index, index, index, index) -> ()
    }) : (index) -> !mpi.subarrays
    %10 = "arith.constant"() <{value = 0 : index}> : () -> index
    %11 = "arith.constant"() <{value = 1 : index}> : () -> index
    %12 = "mpi.comm.create_group"(%10, %2, %11) : (index, index, index) -> !mpi.comm
    %13 = "mpi.subarrays"(%2) <{dims = 2 : i64}> ({
    ^bb0(%14: index):
      %15 = "arith.muli"(%14, %2) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
      %16 = "arith.addi"(%14, %11) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
      %17 = "arith.muli"(%16, %2) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
      %18 = "arith.subi"(%17, %15) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
      "mpi.yield"(%14, %15, %10, %18, %2) : (index, index, index, index, index) -> ()
    }) : (index) -> !mpi.subarrays
    %19 = "arith.constant"() <{value = dense<[1, 2]> : tensor<2xindex>}> : () -> tensor<2xindex>
    %20 = "tensor.extract"(%19, %5) : (tensor<2xindex>, index) -> index
    %21 = "arith.constant"() <{value = 2 : index}> : () -> index
    %22 = "arith.muli"(%5, %21) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
    %23 = "arith.maxsi"(%20, %22) : (index, index) -> index
    %24 = "arith.constant"() <{value = 1 : index}> : () -> index
    %25 = "arith.addi"(%5, %24) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
    %26 = "arith.muli"(%25, %21) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
    %27 = "arith.minsi"(%23, %26) : (index, index) -> index
    %28 = "arith.subi"(%27, %22) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
    %first = "tensor.extract_slice"(%x, %28) <{static_offsets = array<i64: -9223372036854775808, 0>, static_sizes = array<i64: 1, 2>, static_strides = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 1, 0, 0>}> : (tensor<2x2xf32>, index) -> tensor<1x2xf32>
    %zero = "arith.constant"() <{value = dense<0.000000e+00> : tensor<2x2xf32>}> : () -> tensor<2x2xf32>
    %sum = "linalg.matmul"(%x, %w, %zero) <{indexing_maps = [affine_map<(d0, d1, d2) -> (d2, d0)>, affine_map<(d0, d1, d2) -> (d2, d1)>, affine_map<(d0, d1, d2) -> (d0, d1)>], operandSegmentSizes = array<i32: 2, 1>}> ({
    ^bb0(%29: f32, %30: f32, %31: f32):
      %32 = "arith.mulf"(%29, %30) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
      %33 = "arith.addf"(%31, %32) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
      "linalg.yield"(%33) : (f32) -> ()
    }) : (tensor<2x2xf32>, tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
    %34 = "memref.alloc"() <{operandSegmentSizes = array<i32: 0, 0>}> : () -> memref<1x2xf32>
    %35 = "bufferization.to_buffer"(%sum) <{read_only}> : (tensor<2x2xf32>) -> memref<2x2xf32>
    "mpi.reduce_scatter"(%12, %35, %34, %6) <{operationtype = !mpi.operation<"MPI_SUM">}> : (!mpi.comm, memref<2x2xf32>, memref<1x2xf32>, !mpi.subarrays) -> ()
    %36 = "bufferization.to_tensor"(%34) <{restrict, writable}> : (memref<1x2xf32>) -> tensor<1x2xf32>
    %37 = "tensor.empty"() : () -> tensor<1x2xf32>
    %updates = "linalg.generic"(%first, %36, %37) <{indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>], operandSegmentSizes = array<i32: 2, 1>}> ({
    ^bb0(%38: f32, %39: f32, %40: f32):
      %41 = "arith.addf"(%38, %39) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
      "linalg.yield"(%41) : (f32) -> ()
    }) : (tensor<1x2xf32>, tensor<1x2xf32>, tensor<1x2xf32>) -> tensor<1x2xf32>
    %42 = "memref.alloc"() <{operandSegmentSizes = array<i32: 0, 0>}> : () -> memref<2x2xf32>
    %43 = "bufferization.to_buffer"(%updates) <{read_only}> : (tensor<1x2xf32>) -> memref<1x2xf32>
    "mpi.allgatherv"(%12, %43, %42, %6) : (!mpi.comm, memref<1x2xf32>, memref<2x2xf32>, !mpi.subarrays) -> ()
    %44 = "bufferization.to_tensor"(%42) <{restrict, writable}> : (memref<2x2xf32>) -> tensor<2x2xf32>
    %45 = "memref.alloc"() <{operandSegmentSizes = array<i32: 0, 0>}> : () -> memref<4x2xf32>
    %46 = "bufferization.to_buffer"(%x) <{read_only}> : (tensor<2x2xf32>) -> memref<2x2xf32>
    "mpi.allgatherv"(%12, %46, %45, %13) : (!mpi.comm, memref<2x2xf32>, memref<4x2xf32>, !mpi.subarrays) -> ()
    %47 = "bufferization.to_tensor"(%45) <{restrict, writable}> : (memref<4x2xf32>) -> tensor<4x2xf32>
    %y = "tm_tensor.scatter"(%44, %rows, %47) <{dimension_map = array<i64: 0>, unique_indices = true, operandSegmentSizes = array<i32: 2, 1>}> ({
    ^bb0(%new: f32, %old: f32):
      "tm_tensor.yield"(%new) : (f32) -> ()
    }) : (tensor<2x2xf32>, tensor<2x1xi32>, tensor<4x2xf32>) -> tensor<4x2xf32>
    "func.return"(%y) : (tensor<4x2xf32>) -> ()
  }) : () -> ()
}) : () -> ()
