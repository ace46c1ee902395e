builtin.module {
  func.func @main(%arg0: !torch.tensor<[2, 1, 16, 8], f32, "cpu", grad>, %arg1: !torch.tensor<[1024, 8], f32, "cpu", grad>, %arg2: !torch.tensor<[32], i64, "cpu">) -> !torch.tensor<[], f32, "cpu", grad> {
    %0 = torch.tape(@reference, [%arg0, %arg1, %arg2]) : !torch.tape
    %1, %2, %3, %4, %5, %6, %7 = torch.call(@forward, [%arg0, %arg1, %arg2]) : !torch.tensor<[], f32, "cpu">, !torch.tensor<[32], i64, "cpu">, !torch.tensor<[32, 8], f32, "cpu">, !torch.tensor<[1024, 8], f32, "cpu">, !torch.tensor<[2, 1, 16, 8], f32, "cpu">, !torch.tensor<[2, 1, 16, 8], f32, "cpu">, !torch.tensor<[2, 1, 16], f32, "cpu">
    %8 = torch.attach(@backward, [%1], [%arg0, %arg1], [%2, %3, %4, %5, %6, %7], tape = %0) : !torch.tensor<[], f32, "cpu", grad>
    func.return %8 : !torch.tensor<[], f32, "cpu", grad>
  }
  func.func @custom_backward(%0: !torch.tensor<[2, 1, 16, 8], f32, "cpu">, %1: !torch.tensor<[2, 1, 16, 8], f32, "cpu">) -> !torch.tensor<[2, 1, 16, 8], f32, "cpu"> {
    %2 = fusion.region(%1, %0) {torch.strides = #torch.literal<[[128, 128, 8, 1], [128, 128, 8, 1]]>, torch.result_strides = #torch.literal<[[128, 128, 8, 1]]>, fusion.target = "c"} : !torch.tensor<[2, 1, 16, 8], f32, "cpu"> {
    ^bb0(%3: !torch.tensor<[2, 1, 16, 8], f32, "cpu">, %4: !torch.tensor<[2, 1, 16, 8], f32, "cpu">):
      %5 = prim.mul(%3, %4) : !torch.tensor<[2, 1, 16, 8], f32, "cpu">
      fusion.yield(%5)
    }
    func.return %2 : !torch.tensor<[2, 1, 16, 8], f32, "cpu">
  }
  func.func @forward(%arg0: !torch.tensor<[2, 1, 16, 8], f32, "cpu"> {torch.saved}, %arg1: !torch.tensor<[1024, 8], f32, "cpu">, %arg2: !torch.tensor<[32], i64, "cpu"> {torch.saved}) -> (!torch.tensor<[], f32, "cpu">, !torch.tensor<[32], i64, "cpu">, !torch.tensor<[32, 8], f32, "cpu">, !torch.tensor<[1024, 8], f32, "cpu">, !torch.tensor<[2, 1, 16, 8], f32, "cpu">, !torch.tensor<[2, 1, 16, 8], f32, "cpu">, !torch.tensor<[2, 1, 16], f32, "cpu">) {
    %0 = fusion.region(%arg0) {torch.strides = #torch.literal<[[128, 128, 8, 1]]>, torch.result_strides = #torch.literal<[[128, 128, 8, 1]]>, fusion.target = "c"} : !torch.tensor<[2, 1, 16, 8], f32, "cpu"> {
    ^bb0(%1: !torch.tensor<[2, 1, 16, 8], f32, "cpu">):
      %2 = prim.round(%1) : !torch.tensor<[2, 1, 16, 8], f32, "cpu">
      fusion.yield(%2)
    }
    %1, %2 = torch.aten._scaled_dot_product_flash_attention_for_cpu.default(%arg0, %0, %arg0, is_causal = true) {torch.strides = #torch.literal<[[128, 128, 8, 1], [128, 128, 8, 1], [128, 128, 8, 1]]>} : !torch.tensor<[2, 1, 16, 8], f32, "cpu">, !torch.tensor<[2, 1, 16], f32, "cpu">
    %3 = prim.reshape(%1, [32, 8]) : !torch.tensor<[32, 8], f32, "cpu">
    %4, %5, %6 = torch.linear_cross_entropy(%3, %arg1, none, %arg2, 1, -100, gradients = [true, true, false]) {fusion.target = "c"} : !torch.tensor<[], f32, "cpu">, !torch.tensor<[32, 8], f32, "cpu">, !torch.tensor<[1024, 8], f32, "cpu">
    %7 = torch.result(%4, strides = []) : !torch.tensor<[], f32, "cpu">
    func.return %7, %arg2, %5, %6, %arg0, %1, %2 : !torch.tensor<[], f32, "cpu">, !torch.tensor<[32], i64, "cpu">, !torch.tensor<[32, 8], f32, "cpu">, !torch.tensor<[1024, 8], f32, "cpu">, !torch.tensor<[2, 1, 16, 8], f32, "cpu">, !torch.tensor<[2, 1, 16, 8], f32, "cpu">, !torch.tensor<[2, 1, 16], f32, "cpu">
  }
  func.func @backward(%arg2: !torch.tensor<[32], i64, "cpu">, %0: !torch.tensor<[32, 8], f32, "cpu">, %1: !torch.tensor<[1024, 8], f32, "cpu">, %arg0: !torch.tensor<[2, 1, 16, 8], f32, "cpu">, %2: !torch.tensor<[2, 1, 16, 8], f32, "cpu">, %3: !torch.tensor<[2, 1, 16], f32, "cpu">, %grad: !torch.tensor<[], f32, "cpu">) -> (!torch.tensor<[2, 1, 16, 8], f32, "cpu">, !torch.tensor<[1024, 8], f32, "cpu">) {
    %4, %5 = fusion.region(%arg2, %grad, %0, %1) {torch.strides = #torch.literal<[[1], [], [8, 1], [8, 1]]>, torch.result_strides = #torch.literal<[[8, 1], [8, 1]]>, fusion.target = "c"} : !torch.tensor<[32, 8], f32, "cpu">, !torch.tensor<[1024, 8], f32, "cpu"> {
    ^bb0(%6: !torch.tensor<[32], i64, "cpu">, %7: !torch.tensor<[], f32, "cpu">, %8: !torch.tensor<[32, 8], f32, "cpu">, %9: !torch.tensor<[1024, 8], f32, "cpu">):
      %10 = torch.constant(-100) : !torch.scalar<i64, static>
      %11 = prim.ne(%6, %10) : !torch.tensor<[32], bool, "cpu">
      %12 = prim.amax(%11, [0]) : !torch.tensor<[1], bool, "cpu">
      %13 = prim.reshape(%11, [32, 1]) : !torch.tensor<[32, 1], bool, "cpu">
      %14 = prim.not(%13) : !torch.tensor<[32, 1], bool, "cpu">
      %15 = torch.constant(0) : !torch.scalar<i64, static>
      %16 = prim.broadcast(%7, [32, 1]) : !torch.tensor<[32, 1], f32, "cpu">
      %17 = prim.where(%14, %15, %16) : !torch.tensor<[32, 1], f32, "cpu">
      %18 = prim.broadcast(%17, [32, 8]) : !torch.tensor<[32, 8], f32, "cpu">
      %19 = prim.mul(%8, %18) : !torch.tensor<[32, 8], f32, "cpu">
      %20 = prim.reshape(%12, []) : !torch.tensor<[], bool, "cpu">
      %21 = prim.not(%20) : !torch.tensor<[], bool, "cpu">
      %22 = prim.where(%21, %15, %7) : !torch.tensor<[], f32, "cpu">
      %23 = prim.broadcast(%22, [1024, 8]) : !torch.tensor<[1024, 8], f32, "cpu">
      %24 = prim.mul(%9, %23) : !torch.tensor<[1024, 8], f32, "cpu">
      fusion.yield(%19, %24)
    }
    %6 = fusion.region(%arg0) {torch.strides = #torch.literal<[[128, 128, 8, 1]]>, torch.result_strides = #torch.literal<[[128, 128, 8, 1]]>, fusion.target = "c"} : !torch.tensor<[2, 1, 16, 8], f32, "cpu"> {
    ^bb0(%7: !torch.tensor<[2, 1, 16, 8], f32, "cpu">):
      %8 = prim.round(%7) : !torch.tensor<[2, 1, 16, 8], f32, "cpu">
      fusion.yield(%8)
    }
    %7 = prim.reshape(%4, [2, 1, 16, 8]) : !torch.tensor<[2, 1, 16, 8], f32, "cpu">
    %8, %9, %10 = torch.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(%7, %arg0, %6, %arg0, %2, %3, 0.0, true) {torch.strides = #torch.literal<[[128, 128, 8, 1], [128, 128, 8, 1], [128, 128, 8, 1], [128, 128, 8, 1], [128, 128, 8, 1], [16, 1, 1]]>} : !torch.tensor<[2, 1, 16, 8], f32, "cpu">, !torch.tensor<[2, 1, 16, 8], f32, "cpu">, !torch.tensor<[2, 1, 16, 8], f32, "cpu">
    %11 = fusion.region(%8, %10, %9, %arg0) {torch.strides = #torch.literal<[[128, 128, 8, 1], [128, 128, 8, 1], [128, 128, 8, 1], [128, 128, 8, 1]]>, torch.result_strides = #torch.literal<[[128, 128, 8, 1]]>, fusion.target = "c"} : !torch.tensor<[2, 1, 16, 8], f32, "cpu"> {
    ^bb0(%12: !torch.tensor<[2, 1, 16, 8], f32, "cpu">, %13: !torch.tensor<[2, 1, 16, 8], f32, "cpu">, %14: !torch.tensor<[2, 1, 16, 8], f32, "cpu">, %15: !torch.tensor<[2, 1, 16, 8], f32, "cpu">):
      %16 = prim.add(%12, %13) : !torch.tensor<[2, 1, 16, 8], f32, "cpu">
      %17 = prim.mul(%14, %15) : !torch.tensor<[2, 1, 16, 8], f32, "cpu">
      %18 = prim.add(%16, %17) : !torch.tensor<[2, 1, 16, 8], f32, "cpu">
      fusion.yield(%18)
    }
    func.return %11, %5 : !torch.tensor<[2, 1, 16, 8], f32, "cpu">, !torch.tensor<[1024, 8], f32, "cpu">
  }
  func.func @reference(%0: !torch.tensor<[2, 1, 16, 8], f32, "cpu", grad>, %1: !torch.tensor<[1024, 8], f32, "cpu", grad>, %2: !torch.tensor<[32], i64, "cpu">) -> (!torch.tensor<[], f32, "cpu", grad>, !torch.tensor<[2, 1, 16, 8], f32, "cpu", grad>, !torch.tensor<[1024, 8], f32, "cpu", grad>) attributes {torch.reference} {
    %3 = torch.aten.detach.default(%0) : !torch.tensor<[2, 1, 16, 8], f32, "cpu">
    %4 = torch.aten.round.default(%3) : !torch.tensor<[2, 1, 16, 8], f32, "cpu">
    %5 = torch.aten.alias.default(%0) : !torch.tensor<[2, 1, 16, 8], f32, "cpu", grad>
    %6 = torch.attach(@custom_backward, [%4], [%5], [%5]) : !torch.tensor<[2, 1, 16, 8], f32, "cpu", grad>
    %7, %8 = torch.aten._scaled_dot_product_flash_attention_for_cpu.default(%5, %6, %5, is_causal = true) {torch.strides = #torch.literal<[[128, 128, 8, 1], [128, 128, 8, 1], [128, 128, 8, 1]]>} : !torch.tensor<[2, 1, 16, 8], f32, "cpu", grad>, !torch.tensor<[2, 1, 16], f32, "cpu">
    %9 = torch.aten.view.default(%7, [32, 8]) : !torch.tensor<[32, 8], f32, "cpu", grad>
    %10 = torch.aten.alias.default(%1) : !torch.tensor<[1024, 8], f32, "cpu", grad>
    %11, %12, %13 = torch.linear_cross_entropy(%9, %10, none, %2, 1, -100, gradients = [true, true, false]) : !torch.tensor<[], f32, "cpu", grad>, !torch.tensor<[32, 8], f32, "cpu">, !torch.tensor<[1024, 8], f32, "cpu">
    func.return %11, %5, %10 : !torch.tensor<[], f32, "cpu", grad>, !torch.tensor<[2, 1, 16, 8], f32, "cpu", grad>, !torch.tensor<[1024, 8], f32, "cpu", grad>
  }
}
