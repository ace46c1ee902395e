builtin.module {
  func.func @main(%arg0: !torch.tensor<[3, 4], f32, "cpu", grad>, %arg1: !torch.tensor<[4, 4], f32, "cpu", grad>, %arg2: !torch.tensor<[4], f32, "cpu">) -> (!torch.tensor<[3, 4], f32, "cpu", grad>, !torch.tensor<[4, 3], f32, "cpu", grad>, !torch.tensor<[], f32, "cpu", grad>) {
    %0 = torch.tape(@reference, [%arg0, %arg1]) {torch.checkpoint = 0 : i64} : !torch.tape
    %1, %2, %3, %4, %5, %6, %7 = torch.call(@forward, [%arg0, %arg1, %arg2]) {torch.checkpoint = 0 : i64} : !torch.tensor<[4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[4, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">
    %8 = torch.attach(@backward, [%2], [%arg0, %arg1], [%4, %5, %6, %7], tape = %0) {torch.checkpoint = 0 : i64} : !torch.tensor<[3, 4], f32, "cpu", grad>
    %9 = torch.attach(@backward1, [%3], [%8, %arg0], [%4, %6, %7], tape = %0, at = 3) {torch.checkpoint = 0 : i64} : !torch.tensor<[], f32, "cpu", grad>
    %10 = torch.write_back(%arg2, %1) : !torch.tensor<[4], f32, "cpu">
    %11 = torch.alias(%8, "aten.t.default") : !torch.tensor<[4, 3], f32, "cpu", grad>
    func.return %8, %11, %9 : !torch.tensor<[3, 4], f32, "cpu", grad>, !torch.tensor<[4, 3], f32, "cpu", grad>, !torch.tensor<[], f32, "cpu", grad>
  }
  func.func @forward(%arg0: !torch.tensor<[3, 4], f32, "cpu"> {torch.saved}, %arg1: !torch.tensor<[4, 4], f32, "cpu"> {torch.saved}, %arg2: !torch.tensor<[4], f32, "cpu">) -> (!torch.tensor<[4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[4, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">) {
    %0 = torch.aten.mm.default(%arg0, %arg1) {torch.checkpoint = 0 : i64} : !torch.tensor<[3, 4], f32, "cpu">
    %1, %2, %3, %4 = fusion.region(%0, %arg2, %arg0) {torch.strides = #torch.literal<[[4, 1], [1], [4, 1]]>, torch.result_strides = #torch.literal<[[4, 1], [4, 1], [1], [1, 1]]>, fusion.target = "nvfuser"} : !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[4], f32, "cpu">, !torch.tensor<[1, 1], f32, "cpu"> {
    ^bb0(%5: !torch.tensor<[3, 4], f32, "cpu">, %6: !torch.tensor<[4], f32, "cpu">, %7: !torch.tensor<[3, 4], f32, "cpu">):
      %8 = prim.tanh(%5) {torch.checkpoint = 0 : i64} : !torch.tensor<[3, 4], f32, "cpu">
      %9 = prim.exp(%8) : !torch.tensor<[3, 4], f32, "cpu">
      %10 = prim.sum(%9, [0]) : !torch.tensor<[1, 4], f32, "cpu">
      %11 = prim.reshape(%10, [4]) : !torch.tensor<[4], f32, "cpu">
      %12 = prim.add(%6, %11) : !torch.tensor<[4], f32, "cpu">
      %13 = prim.mul(%9, %7) : !torch.tensor<[3, 4], f32, "cpu">
      %14 = prim.sum(%13, [0, 1]) : !torch.tensor<[1, 1], f32, "cpu">
      fusion.yield(%8, %9, %12, %14)
    }
    %5 = torch.result(%2, strides = [4, 1], saved = true) : !torch.tensor<[3, 4], f32, "cpu">
    %6 = prim.reshape(%4, []) : !torch.tensor<[], f32, "cpu">
    %7 = torch.result(%6, strides = []) : !torch.tensor<[], f32, "cpu">
    %8 = torch.result(%3) : !torch.tensor<[4], f32, "cpu">
    func.return %8, %5, %7, %1, %arg1, %arg0, %2 : !torch.tensor<[4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[4, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">
  }
  func.func @backward(%0: !torch.tensor<[3, 4], f32, "cpu">, %arg1: !torch.tensor<[4, 4], f32, "cpu">, %arg0: !torch.tensor<[3, 4], f32, "cpu">, %1: !torch.tensor<[3, 4], f32, "cpu">, %grad: !torch.tensor<[3, 4], f32, "cpu">) -> (!torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[4, 4], f32, "cpu">) {
    %2 = fusion.region(%0, %grad) {torch.strides = #torch.literal<[[4, 1], [4, 1]]>, torch.result_strides = #torch.literal<[[4, 1]]>, fusion.target = "nvfuser"} : !torch.tensor<[3, 4], f32, "cpu"> {
    ^bb0(%3: !torch.tensor<[3, 4], f32, "cpu">, %4: !torch.tensor<[3, 4], f32, "cpu">):
      %5 = prim.exp(%3) : !torch.tensor<[3, 4], f32, "cpu">
      %6 = prim.mul(%4, %5) : !torch.tensor<[3, 4], f32, "cpu">
      %7 = prim.mul(%3, %3) : !torch.tensor<[3, 4], f32, "cpu">
      %8 = torch.constant(1) : !torch.scalar<i64, static>
      %9 = prim.sub(%8, %7) : !torch.tensor<[3, 4], f32, "cpu">
      %10 = prim.mul(%6, %9) : !torch.tensor<[3, 4], f32, "cpu">
      fusion.yield(%10)
    }
    %3 = prim.permute(%arg1, [1, 0]) : !torch.tensor<[4, 4], f32, "cpu">
    %4 = torch.aten.mm.default(%2, %3) : !torch.tensor<[3, 4], f32, "cpu">
    %5 = prim.permute(%arg0, [1, 0]) : !torch.tensor<[4, 3], f32, "cpu">
    %6 = torch.aten.mm.default(%5, %2) : !torch.tensor<[4, 4], f32, "cpu">
    func.return %4, %6 : !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[4, 4], f32, "cpu">
  }
  func.func @backward1(%0: !torch.tensor<[3, 4], f32, "cpu">, %arg0: !torch.tensor<[3, 4], f32, "cpu">, %1: !torch.tensor<[3, 4], f32, "cpu">, %grad: !torch.tensor<[], f32, "cpu">) -> (!torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">) {
    %2 = fusion.region(%0, %grad) {torch.strides = #torch.literal<[[4, 1], []]>, torch.result_strides = #torch.literal<[[4, 1]]>, fusion.target = "nvfuser"} : !torch.tensor<[3, 4], f32, "cpu"> {
    ^bb0(%3: !torch.tensor<[3, 4], f32, "cpu">, %4: !torch.tensor<[], f32, "cpu">):
      %5 = prim.exp(%3) : !torch.tensor<[3, 4], f32, "cpu">
      %6 = prim.broadcast(%4, [3, 4]) : !torch.tensor<[3, 4], f32, "cpu">
      %7 = prim.mul(%6, %5) : !torch.tensor<[3, 4], f32, "cpu">
      fusion.yield(%7)
    }
    %3 = fusion.region(%grad, %arg0) {torch.strides = #torch.literal<[[], [4, 1]]>, torch.result_strides = #torch.literal<[[4, 1]]>, fusion.target = "nvfuser"} : !torch.tensor<[3, 4], f32, "cpu"> {
    ^bb0(%4: !torch.tensor<[], f32, "cpu">, %5: !torch.tensor<[3, 4], f32, "cpu">):
      %6 = prim.broadcast(%4, [3, 4]) : !torch.tensor<[3, 4], f32, "cpu">
      %7 = prim.mul(%6, %5) : !torch.tensor<[3, 4], f32, "cpu">
      fusion.yield(%7)
    }
    func.return %3, %2 : !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">
  }
  func.func @reference(%0: !torch.tensor<[3, 4], f32, "cpu", grad>, %1: !torch.tensor<[4, 4], f32, "cpu", grad>) -> (!torch.tensor<[3, 4], f32, "cpu", grad>, !torch.tensor<[3, 4], f32, "cpu", grad>, !torch.tensor<[4, 4], f32, "cpu", grad>, !torch.tensor<[], f32, "cpu", grad>, !torch.tensor<[3, 4], f32, "cpu", grad>, !torch.tensor<[3, 4], f32, "cpu", grad>) attributes {torch.reference} {
    %2 = torch.aten.alias.default(%0) : !torch.tensor<[3, 4], f32, "cpu", grad>
    %3 = torch.aten.alias.default(%1) : !torch.tensor<[4, 4], f32, "cpu", grad>
    %4 = torch.aten.mm.default(%2, %3) {torch.checkpoint = 0 : i64} : !torch.tensor<[3, 4], f32, "cpu", grad>
    %5 = torch.aten.tanh.default(%4) {torch.checkpoint = 0 : i64} : !torch.tensor<[3, 4], f32, "cpu", grad>
    %6 = torch.aten.exp.default(%5) : !torch.tensor<[3, 4], f32, "cpu", grad>
    %7 = torch.aten.alias.default(%6) : !torch.tensor<[3, 4], f32, "cpu", grad>
    %8 = torch.aten.alias.default(%0) : !torch.tensor<[3, 4], f32, "cpu", grad>
    %9 = torch.aten.mul.Tensor(%7, %8) : !torch.tensor<[3, 4], f32, "cpu", grad>
    %10 = torch.aten.sum.default(%9) : !torch.tensor<[], f32, "cpu", grad>
    func.return %6, %2, %3, %10, %7, %8 : !torch.tensor<[3, 4], f32, "cpu", grad>, !torch.tensor<[3, 4], f32, "cpu", grad>, !torch.tensor<[4, 4], f32, "cpu", grad>, !torch.tensor<[], f32, "cpu", grad>, !torch.tensor<[3, 4], f32, "cpu", grad>, !torch.tensor<[3, 4], f32, "cpu", grad>
  }
}
