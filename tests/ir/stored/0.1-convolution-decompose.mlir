builtin.module {
  func.func @main(%arg0: !torch.tensor<[2, 3, 6, 6], f32, "cpu">, %arg1: !torch.tensor<[4, 3, 3, 3], f32, "cpu", grad>, %arg2: !torch.tensor<[4], f32, "cpu">, %arg3: !torch.tensor<[4], f32, "cpu">) -> !torch.tensor<[2, 4, 2, 2], f32, "cpu", grad> {
    %0 = torch.tape(@reference, [%arg0, %arg1]) : !torch.tape
    %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12 = torch.call(@forward, [%arg0, %arg1, %arg2, %arg3]) : !torch.tensor<[4], f32, "cpu">, !torch.tensor<[4], f32, "cpu">, !torch.tensor<[2, 4, 2, 2], f32, "cpu">, !torch.tensor<[2, 4, 2, 2], i64, "cpu">, !torch.tensor<[2, 4, 4, 4], f32, "cpu">, !torch.tensor<[2, 4, 4, 4], f32, "cpu">, !torch.tensor<[4], f32, "cpu">, !torch.tensor<[4], f32, "cpu">, !torch.tensor<[4], f32, "cpu">, !torch.tensor<[4], f32, "cpu">, !torch.tensor<[2, 3, 6, 6], f32, "cpu">, !torch.tensor<[4, 3, 3, 3], f32, "cpu">
    %13 = torch.attach(@backward, [%3], [%arg1], [%4, %5, %6, %7, %8, %9, %10, %11, %12], tape = %0) : !torch.tensor<[2, 4, 2, 2], f32, "cpu", grad>
    %14 = torch.write_back(%arg2, %1) : !torch.tensor<[4], f32, "cpu">
    %15 = torch.write_back(%arg3, %2) : !torch.tensor<[4], f32, "cpu">
    func.return %13 : !torch.tensor<[2, 4, 2, 2], f32, "cpu", grad>
  }
  func.func @forward(%arg0: !torch.tensor<[2, 3, 6, 6], f32, "cpu"> {torch.saved}, %arg1: !torch.tensor<[4, 3, 3, 3], f32, "cpu"> {torch.saved}, %arg2: !torch.tensor<[4], f32, "cpu">, %arg3: !torch.tensor<[4], f32, "cpu">) -> (!torch.tensor<[4], f32, "cpu">, !torch.tensor<[4], f32, "cpu">, !torch.tensor<[2, 4, 2, 2], f32, "cpu">, !torch.tensor<[2, 4, 2, 2], i64, "cpu">, !torch.tensor<[2, 4, 4, 4], f32, "cpu">, !torch.tensor<[2, 4, 4, 4], f32, "cpu">, !torch.tensor<[4], f32, "cpu">, !torch.tensor<[4], f32, "cpu">, !torch.tensor<[4], f32, "cpu">, !torch.tensor<[4], f32, "cpu">, !torch.tensor<[2, 3, 6, 6], f32, "cpu">, !torch.tensor<[4, 3, 3, 3], f32, "cpu">) {
    %0 = torch.aten.convolution.default(%arg0, %arg1, none, [1, 1], [0, 0], [1, 1], false, [0, 0], 1) {torch.strides = #torch.literal<[[108, 36, 6, 1], [27, 9, 3, 1]]>} : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
    %1 = prim.cast(%0, f64) : !torch.tensor<[2, 4, 4, 4], f64, "cpu">
    %2 = prim.sum(%1, [0, 2, 3]) : !torch.tensor<[1, 4, 1, 1], f64, "cpu">
    %3 = torch.constant(32) : !torch.scalar<i64, static>
    %4 = prim.div(%2, %3) : !torch.tensor<[1, 4, 1, 1], f64, "cpu">
    %5 = prim.cast(%4, f32) : !torch.tensor<[1, 4, 1, 1], f32, "cpu">
    %6 = prim.broadcast(%5, [2, 4, 4, 4]) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
    %7 = prim.sub(%0, %6) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
    %8 = prim.mul(%7, %7) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
    %9 = prim.sum(%8, [0, 2, 3]) : !torch.tensor<[1, 4, 1, 1], f32, "cpu">
    %10 = torch.constant(32) : !torch.scalar<i64, static>
    %11 = prim.div(%9, %10) : !torch.tensor<[1, 4, 1, 1], f32, "cpu">
    %12 = torch.constant(1.0e-05) : !torch.scalar<f64, static>
    %13 = prim.add(%11, %12) : !torch.tensor<[1, 4, 1, 1], f32, "cpu">
    %14 = prim.rsqrt(%13) : !torch.tensor<[1, 4, 1, 1], f32, "cpu">
    %15 = prim.broadcast(%5, [2, 4, 4, 4]) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
    %16 = prim.sub(%0, %15) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
    %17 = prim.broadcast(%14, [2, 4, 4, 4]) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
    %18 = prim.mul(%16, %17) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
    %19 = prim.reshape(%5, [4]) : !torch.tensor<[4], f32, "cpu">
    %20 = prim.reshape(%14, [4]) : !torch.tensor<[4], f32, "cpu">
    %21 = prim.reshape(%9, [4]) : !torch.tensor<[4], f32, "cpu">
    %22 = torch.constant(31) : !torch.scalar<i64, static>
    %23 = prim.div(%21, %22) : !torch.tensor<[4], f32, "cpu">
    %24 = torch.constant(0.1) : !torch.scalar<f64, static>
    %25 = prim.mul(%24, %19) : !torch.tensor<[4], f32, "cpu">
    %26 = torch.constant(0.9) : !torch.scalar<f64, static>
    %27 = prim.mul(%26, %arg2) : !torch.tensor<[4], f32, "cpu">
    %28 = prim.add(%25, %27) : !torch.tensor<[4], f32, "cpu">
    %29 = torch.constant(0.1) : !torch.scalar<f64, static>
    %30 = prim.mul(%29, %23) : !torch.tensor<[4], f32, "cpu">
    %31 = torch.constant(0.9) : !torch.scalar<f64, static>
    %32 = prim.mul(%31, %arg3) : !torch.tensor<[4], f32, "cpu">
    %33 = prim.add(%30, %32) : !torch.tensor<[4], f32, "cpu">
    %34 = torch.constant(0) : !torch.scalar<i64, static>
    %35 = prim.lt(%18, %34) : !torch.tensor<[2, 4, 4, 4], bool, "cpu">
    %36 = torch.constant(0) : !torch.scalar<i64, static>
    %37 = prim.where(%35, %36, %18) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
    %38, %39 = torch.aten.max_pool2d_with_indices.default(%37, [2, 2]) {torch.strides = #torch.literal<[[64, 16, 4, 1]]>} : !torch.tensor<[2, 4, 2, 2], f32, "cpu">, !torch.tensor<[2, 4, 2, 2], i64, "cpu">
    %40 = torch.result(%38, strides = [16, 4, 2, 1]) : !torch.tensor<[2, 4, 2, 2], f32, "cpu">
    %41 = torch.result(%28) : !torch.tensor<[4], f32, "cpu">
    %42 = torch.result(%33) : !torch.tensor<[4], f32, "cpu">
    func.return %41, %42, %40, %39, %37, %0, %28, %33, %19, %20, %arg0, %arg1 : !torch.tensor<[4], f32, "cpu">, !torch.tensor<[4], f32, "cpu">, !torch.tensor<[2, 4, 2, 2], f32, "cpu">, !torch.tensor<[2, 4, 2, 2], i64, "cpu">, !torch.tensor<[2, 4, 4, 4], f32, "cpu">, !torch.tensor<[2, 4, 4, 4], f32, "cpu">, !torch.tensor<[4], f32, "cpu">, !torch.tensor<[4], f32, "cpu">, !torch.tensor<[4], f32, "cpu">, !torch.tensor<[4], f32, "cpu">, !torch.tensor<[2, 3, 6, 6], f32, "cpu">, !torch.tensor<[4, 3, 3, 3], f32, "cpu">
  }
  func.func @backward(%0: !torch.tensor<[2, 4, 2, 2], i64, "cpu">, %1: !torch.tensor<[2, 4, 4, 4], f32, "cpu">, %2: !torch.tensor<[2, 4, 4, 4], f32, "cpu">, %3: !torch.tensor<[4], f32, "cpu">, %4: !torch.tensor<[4], f32, "cpu">, %5: !torch.tensor<[4], f32, "cpu">, %6: !torch.tensor<[4], f32, "cpu">, %arg0: !torch.tensor<[2, 3, 6, 6], f32, "cpu">, %arg1: !torch.tensor<[4, 3, 3, 3], f32, "cpu">, %grad: !torch.tensor<[2, 4, 2, 2], f32, "cpu">) -> !torch.tensor<[4, 3, 3, 3], f32, "cpu"> {
    %7 = prim.cast(%0, i16) : !torch.tensor<[2, 4, 2, 2], i16, "cpu">
    %8 = prim.cast(%7, i64) : !torch.tensor<[2, 4, 2, 2], i64, "cpu">
    %9 = torch.aten.max_pool2d_with_indices_backward.default(%grad, %1, [2, 2], [], [0, 0], [1, 1], false, %8) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
    %10 = torch.constant(0) : !torch.scalar<i64, static>
    %11 = prim.le(%1, %10) : !torch.tensor<[2, 4, 4, 4], bool, "cpu">
    %12 = torch.constant(0) : !torch.scalar<i64, static>
    %13 = prim.where(%11, %12, %9) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
    %14 = prim.reshape(%5, [4, 1, 1]) : !torch.tensor<[4, 1, 1], f32, "cpu">
    %15 = prim.reshape(%6, [4, 1, 1]) : !torch.tensor<[4, 1, 1], f32, "cpu">
    %16 = prim.broadcast(%14, [2, 4, 4, 4]) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
    %17 = prim.sub(%2, %16) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
    %18 = prim.broadcast(%15, [2, 4, 4, 4]) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
    %19 = prim.mul(%17, %18) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
    %20 = prim.sum(%13, [0, 2, 3]) : !torch.tensor<[1, 4, 1, 1], f32, "cpu">
    %21 = torch.constant(32) : !torch.scalar<i64, static>
    %22 = prim.div(%20, %21) : !torch.tensor<[1, 4, 1, 1], f32, "cpu">
    %23 = prim.broadcast(%22, [2, 4, 4, 4]) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
    %24 = prim.sub(%13, %23) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
    %25 = prim.mul(%13, %19) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
    %26 = prim.sum(%25, [0, 2, 3]) : !torch.tensor<[1, 4, 1, 1], f32, "cpu">
    %27 = torch.constant(32) : !torch.scalar<i64, static>
    %28 = prim.div(%26, %27) : !torch.tensor<[1, 4, 1, 1], f32, "cpu">
    %29 = prim.broadcast(%28, [2, 4, 4, 4]) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
    %30 = prim.mul(%19, %29) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
    %31 = prim.sub(%24, %30) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
    %32 = prim.broadcast(%15, [2, 4, 4, 4]) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
    %33 = prim.mul(%31, %32) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
    %34, %35, %36 = torch.aten.convolution_backward.default(%33, %arg0, %arg1, none, [1, 1], [0, 0], [1, 1], false, [0, 0], 1, [false, true, false]) {torch.strides = #torch.literal<[[64, 16, 4, 1], [108, 36, 6, 1], [27, 9, 3, 1]]>} : none, !torch.tensor<[4, 3, 3, 3], f32, "cpu">, none
    func.return %35 : !torch.tensor<[4, 3, 3, 3], f32, "cpu">
  }
  func.func @reference(%0: !torch.tensor<[2, 3, 6, 6], f32, "cpu">, %1: !torch.tensor<[4, 3, 3, 3], f32, "cpu", grad>) -> (!torch.tensor<[2, 4, 2, 2], f32, "cpu", grad>, !torch.tensor<[4, 3, 3, 3], f32, "cpu", grad>) attributes {torch.reference} {
    %2 = torch.aten.alias.default(%1) : !torch.tensor<[4, 3, 3, 3], f32, "cpu", grad>
    %3 = torch.aten.convolution.default(%0, %2, none, [1, 1], [0, 0], [1, 1], false, [0, 0], 1) {torch.strides = #torch.literal<[[108, 36, 6, 1], [27, 9, 3, 1]]>} : !torch.tensor<[2, 4, 4, 4], f32, "cpu", grad>
    %4, %5, %6 = torch.aten._native_batch_norm_legit.no_stats(%3, none, none, true, 0.1, 1.0e-05) : !torch.tensor<[2, 4, 4, 4], f32, "cpu", grad>, !torch.tensor<[4], f32, "cpu">, !torch.tensor<[4], f32, "cpu">
    %7 = torch.aten.relu.default(%4) : !torch.tensor<[2, 4, 4, 4], f32, "cpu", grad>
    %8, %9 = torch.aten.max_pool2d_with_indices.default(%7, [2, 2]) {torch.strides = #torch.literal<[[64, 16, 4, 1]]>} : !torch.tensor<[2, 4, 2, 2], f32, "cpu", grad>, !torch.tensor<[2, 4, 2, 2], i64, "cpu">
    func.return %8, %2 : !torch.tensor<[2, 4, 2, 2], f32, "cpu", grad>, !torch.tensor<[4, 3, 3, 3], f32, "cpu", grad>
  }
}
