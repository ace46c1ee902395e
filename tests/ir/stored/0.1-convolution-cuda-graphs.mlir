builtin.module {
  func.func @main(%arg0: !torch.tensor<[2, 3, 6, 6], f32, "cpu">, %arg1: !torch.tensor<[4, 3, 3, 3], f32, "cpu", grad>, %arg2: !torch.tensor<[4], f32, "cpu">, %arg3: !torch.tensor<[4], f32, "cpu">) -> !torch.tensor<[2, 4, 2, 2], f32, "cpu", grad> {
    %0 = torch.tape(@reference, [%arg0, %arg1]) : !torch.tape
    %1, %2, %3, %4, %5, %6, %7, %8, %9 = torch.call(@forward, [%arg0, %arg1, %arg2, %arg3]) : !torch.tensor<[4], f32, "cpu">, !torch.tensor<[4], f32, "cpu">, !torch.tensor<[2, 4, 2, 2], f32, "cpu">, !torch.tensor<[2, 4, 2, 2], i16, "cpu">, !torch.tensor<[1, 4, 1, 1], f32, "cpu">, !torch.tensor<[1, 4, 1, 1], f32, "cpu">, !torch.tensor<[2, 4, 4, 4], f32, "cpu">, !torch.tensor<[2, 3, 6, 6], f32, "cpu">, !torch.tensor<[4, 3, 3, 3], f32, "cpu">
    %10 = torch.attach(@backward, [%3], [%arg1], [%4, %5, %6, %7, %8, %9], tape = %0) : !torch.tensor<[2, 4, 2, 2], f32, "cpu", grad>
    %11 = torch.write_back(%arg2, %1) : !torch.tensor<[4], f32, "cpu">
    %12 = torch.write_back(%arg3, %2) : !torch.tensor<[4], f32, "cpu">
    func.return %10 : !torch.tensor<[2, 4, 2, 2], f32, "cpu", grad>
  }
  func.func @forward(%arg0: !torch.tensor<[2, 3, 6, 6], f32, "cpu"> {torch.saved}, %arg1: !torch.tensor<[4, 3, 3, 3], f32, "cpu"> {torch.saved}, %arg2: !torch.tensor<[4], f32, "cpu">, %arg3: !torch.tensor<[4], f32, "cpu">) -> (!torch.tensor<[4], f32, "cpu">, !torch.tensor<[4], f32, "cpu">, !torch.tensor<[2, 4, 2, 2], f32, "cpu">, !torch.tensor<[2, 4, 2, 2], i16, "cpu">, !torch.tensor<[1, 4, 1, 1], f32, "cpu">, !torch.tensor<[1, 4, 1, 1], f32, "cpu">, !torch.tensor<[2, 4, 4, 4], f32, "cpu">, !torch.tensor<[2, 3, 6, 6], f32, "cpu">, !torch.tensor<[4, 3, 3, 3], f32, "cpu">) attributes {torch.not_recorded = "it works with tensors on cpu"} {
    %0 = torch.aten.convolution.default(%arg0, %arg1, none, [1, 1], [0, 0], [1, 1], false, [0, 0], 1) {torch.strides = #torch.literal<[[108, 36, 6, 1], [27, 9, 3, 1]]>} : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
    %1, %2, %3, %4, %5 = fusion.region(%0, %arg2, %arg3) {torch.strides = #torch.literal<[[64, 16, 4, 1], [1], [1]]>, torch.result_strides = #torch.literal<[[4, 1, 1, 1], [4, 1, 1, 1], [1], [1], [64, 16, 4, 1]]>, fusion.target = "c"} : !torch.tensor<[1, 4, 1, 1], f32, "cpu">, !torch.tensor<[1, 4, 1, 1], f32, "cpu">, !torch.tensor<[4], f32, "cpu">, !torch.tensor<[4], f32, "cpu">, !torch.tensor<[2, 4, 4, 4], f32, "cpu"> {
    ^bb0(%6: !torch.tensor<[2, 4, 4, 4], f32, "cpu">, %7: !torch.tensor<[4], f32, "cpu">, %8: !torch.tensor<[4], f32, "cpu">):
      %9 = prim.cast(%6, f64) : !torch.tensor<[2, 4, 4, 4], f64, "cpu">
      %10 = prim.sum(%9, [0, 2, 3]) : !torch.tensor<[1, 4, 1, 1], f64, "cpu">
      %11 = torch.constant(32) : !torch.scalar<i64, static>
      %12 = prim.div(%10, %11) : !torch.tensor<[1, 4, 1, 1], f64, "cpu">
      %13 = prim.cast(%12, f32) : !torch.tensor<[1, 4, 1, 1], f32, "cpu">
      %14 = prim.broadcast(%13, [2, 4, 4, 4]) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      %15 = prim.sub(%6, %14) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      %16 = prim.mul(%15, %15) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      %17 = prim.sum(%16, [0, 2, 3]) : !torch.tensor<[1, 4, 1, 1], f32, "cpu">
      %18 = prim.div(%17, %11) : !torch.tensor<[1, 4, 1, 1], f32, "cpu">
      %19 = torch.constant(1.0e-05) : !torch.scalar<f64, static>
      %20 = prim.add(%18, %19) : !torch.tensor<[1, 4, 1, 1], f32, "cpu">
      %21 = prim.rsqrt(%20) : !torch.tensor<[1, 4, 1, 1], f32, "cpu">
      %22 = prim.broadcast(%21, [2, 4, 4, 4]) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      %23 = prim.mul(%15, %22) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      %24 = prim.reshape(%17, [4]) : !torch.tensor<[4], f32, "cpu">
      %25 = torch.constant(31) : !torch.scalar<i64, static>
      %26 = prim.div(%24, %25) : !torch.tensor<[4], f32, "cpu">
      %27 = torch.constant(0.1) : !torch.scalar<f64, static>
      %28 = prim.reshape(%13, [4]) : !torch.tensor<[4], f32, "cpu">
      %29 = prim.mul(%27, %28) : !torch.tensor<[4], f32, "cpu">
      %30 = torch.constant(0.9) : !torch.scalar<f64, static>
      %31 = prim.mul(%30, %7) : !torch.tensor<[4], f32, "cpu">
      %32 = prim.add(%29, %31) : !torch.tensor<[4], f32, "cpu">
      %33 = prim.mul(%27, %26) : !torch.tensor<[4], f32, "cpu">
      %34 = prim.mul(%30, %8) : !torch.tensor<[4], f32, "cpu">
      %35 = prim.add(%33, %34) : !torch.tensor<[4], f32, "cpu">
      %36 = torch.constant(0) : !torch.scalar<i64, static>
      %37 = prim.lt(%23, %36) : !torch.tensor<[2, 4, 4, 4], bool, "cpu">
      %38 = prim.where(%37, %36, %23) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      fusion.yield(%13, %21, %32, %35, %38)
    }
    %6, %7 = torch.aten.max_pool2d_with_indices.default(%5, [2, 2]) {torch.strides = #torch.literal<[[64, 16, 4, 1]]>} : !torch.tensor<[2, 4, 2, 2], f32, "cpu">, !torch.tensor<[2, 4, 2, 2], i64, "cpu">
    %8 = fusion.region(%7) {torch.strides = #torch.literal<[[16, 4, 2, 1]]>, torch.result_strides = #torch.literal<[[16, 4, 2, 1]]>, fusion.target = "c"} : !torch.tensor<[2, 4, 2, 2], i16, "cpu"> {
    ^bb0(%9: !torch.tensor<[2, 4, 2, 2], i64, "cpu">):
      %10 = prim.cast(%9, i16) : !torch.tensor<[2, 4, 2, 2], i16, "cpu">
      fusion.yield(%10)
    }
    %9 = torch.result(%6, strides = [16, 4, 2, 1]) : !torch.tensor<[2, 4, 2, 2], f32, "cpu">
    %10 = torch.result(%3) : !torch.tensor<[4], f32, "cpu">
    %11 = torch.result(%4) : !torch.tensor<[4], f32, "cpu">
    func.return %10, %11, %9, %8, %2, %1, %0, %arg0, %arg1 : !torch.tensor<[4], f32, "cpu">, !torch.tensor<[4], f32, "cpu">, !torch.tensor<[2, 4, 2, 2], f32, "cpu">, !torch.tensor<[2, 4, 2, 2], i16, "cpu">, !torch.tensor<[1, 4, 1, 1], f32, "cpu">, !torch.tensor<[1, 4, 1, 1], f32, "cpu">, !torch.tensor<[2, 4, 4, 4], f32, "cpu">, !torch.tensor<[2, 3, 6, 6], f32, "cpu">, !torch.tensor<[4, 3, 3, 3], f32, "cpu">
  }
  func.func @backward(%0: !torch.tensor<[2, 4, 2, 2], i16, "cpu">, %1: !torch.tensor<[1, 4, 1, 1], f32, "cpu">, %2: !torch.tensor<[1, 4, 1, 1], f32, "cpu">, %3: !torch.tensor<[2, 4, 4, 4], f32, "cpu">, %arg0: !torch.tensor<[2, 3, 6, 6], f32, "cpu">, %arg1: !torch.tensor<[4, 3, 3, 3], f32, "cpu">, %grad: !torch.tensor<[2, 4, 2, 2], f32, "cpu">) -> !torch.tensor<[4, 3, 3, 3], f32, "cpu"> attributes {torch.not_recorded = "it works with tensors on cpu"} {
    %4 = fusion.region(%0) {torch.strides = #torch.literal<[[16, 4, 2, 1]]>, torch.result_strides = #torch.literal<[[16, 4, 2, 1]]>, fusion.target = "c"} : !torch.tensor<[2, 4, 2, 2], i64, "cpu"> {
    ^bb0(%5: !torch.tensor<[2, 4, 2, 2], i16, "cpu">):
      %6 = prim.cast(%5, i64) : !torch.tensor<[2, 4, 2, 2], i64, "cpu">
      fusion.yield(%6)
    }
    %5 = fusion.region(%3, %2, %1) {torch.strides = #torch.literal<[[64, 16, 4, 1], [4, 1, 1, 1], [4, 1, 1, 1]]>, torch.result_strides = #torch.literal<[[64, 16, 4, 1]]>, fusion.target = "c"} : !torch.tensor<[2, 4, 4, 4], f32, "cpu"> {
    ^bb0(%6: !torch.tensor<[2, 4, 4, 4], f32, "cpu">, %7: !torch.tensor<[1, 4, 1, 1], f32, "cpu">, %8: !torch.tensor<[1, 4, 1, 1], f32, "cpu">):
      %9 = prim.broadcast(%7, [2, 4, 4, 4]) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      %10 = prim.sub(%6, %9) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      %11 = prim.broadcast(%8, [2, 4, 4, 4]) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      %12 = prim.mul(%10, %11) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      %13 = torch.constant(0) : !torch.scalar<i64, static>
      %14 = prim.lt(%12, %13) : !torch.tensor<[2, 4, 4, 4], bool, "cpu">
      %15 = prim.where(%14, %13, %12) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      fusion.yield(%15)
    }
    %6 = torch.aten.max_pool2d_with_indices_backward.default(%grad, %5, [2, 2], [], [0, 0], [1, 1], false, %4) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
    %7 = prim.reshape(%2, [4, 1, 1]) : !torch.tensor<[4, 1, 1], f32, "cpu">
    %8 = prim.reshape(%1, [4, 1, 1]) : !torch.tensor<[4, 1, 1], f32, "cpu">
    %9 = fusion.region(%3, %2, %1, %6, %7, %8) {torch.strides = #torch.literal<[[64, 16, 4, 1], [4, 1, 1, 1], [4, 1, 1, 1], [64, 16, 4, 1], [1, 1, 1], [1, 1, 1]]>, torch.result_strides = #torch.literal<[[64, 16, 4, 1]]>, fusion.target = "c"} : !torch.tensor<[2, 4, 4, 4], f32, "cpu"> {
    ^bb0(%10: !torch.tensor<[2, 4, 4, 4], f32, "cpu">, %11: !torch.tensor<[1, 4, 1, 1], f32, "cpu">, %12: !torch.tensor<[1, 4, 1, 1], f32, "cpu">, %13: !torch.tensor<[2, 4, 4, 4], f32, "cpu">, %14: !torch.tensor<[4, 1, 1], f32, "cpu">, %15: !torch.tensor<[4, 1, 1], f32, "cpu">):
      %16 = prim.broadcast(%11, [2, 4, 4, 4]) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      %17 = prim.sub(%10, %16) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      %18 = prim.broadcast(%12, [2, 4, 4, 4]) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      %19 = prim.mul(%17, %18) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      %20 = torch.constant(0) : !torch.scalar<i64, static>
      %21 = prim.lt(%19, %20) : !torch.tensor<[2, 4, 4, 4], bool, "cpu">
      %22 = prim.where(%21, %20, %19) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      %23 = prim.le(%22, %20) : !torch.tensor<[2, 4, 4, 4], bool, "cpu">
      %24 = prim.where(%23, %20, %13) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      %25 = prim.sum(%24, [0, 2, 3]) : !torch.tensor<[1, 4, 1, 1], f32, "cpu">
      %26 = torch.constant(32) : !torch.scalar<i64, static>
      %27 = prim.div(%25, %26) : !torch.tensor<[1, 4, 1, 1], f32, "cpu">
      %28 = prim.broadcast(%27, [2, 4, 4, 4]) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      %29 = prim.sub(%24, %28) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      %30 = prim.broadcast(%14, [2, 4, 4, 4]) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      %31 = prim.sub(%10, %30) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      %32 = prim.broadcast(%15, [2, 4, 4, 4]) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      %33 = prim.mul(%31, %32) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      %34 = prim.mul(%24, %33) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      %35 = prim.sum(%34, [0, 2, 3]) : !torch.tensor<[1, 4, 1, 1], f32, "cpu">
      %36 = prim.div(%35, %26) : !torch.tensor<[1, 4, 1, 1], f32, "cpu">
      %37 = prim.broadcast(%36, [2, 4, 4, 4]) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      %38 = prim.mul(%33, %37) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      %39 = prim.sub(%29, %38) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      %40 = prim.mul(%39, %32) : !torch.tensor<[2, 4, 4, 4], f32, "cpu">
      fusion.yield(%40)
    }
    %10, %11, %12 = torch.aten.convolution_backward.default(%9, %arg0, %arg1, none, [1, 1], [0, 0], [1, 1], false, [0, 0], 1, [false, true, false]) {torch.strides = #torch.literal<[[64, 16, 4, 1], [108, 36, 6, 1], [27, 9, 3, 1]]>} : none, !torch.tensor<[4, 3, 3, 3], f32, "cpu">, none
    func.return %11 : !torch.tensor<[4, 3, 3, 3], f32, "cpu">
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
