builtin.module {
  func.func @main(%arg0: !torch.tensor<[3, 4], f32, "cpu", grad>, %arg1: !torch.tensor<[4, 4], f32, "cpu", grad>, %arg2: !torch.tensor<[4], f32, "cpu">) -> (!torch.tensor<[3, 4], f32, "cpu", grad>, !torch.tensor<[4, 3], f32, "cpu", grad>, !torch.tensor<[], f32, "cpu", grad>) {
    %0 = torch.tape(@reference, [%arg0, %arg1]) {torch.checkpoint = 0 : i64} : !torch.tape
    %1, %2, %3, %4, %5, %6, %7 = torch.call(@forward, [%arg0, %arg1, %arg2]) {torch.checkpoint = 0 : i64} : !torch.tensor<[4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[4, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">
    %8 = torch.attach(@backward, [%2], [%arg0, %arg1], [%4, %5, %6, %7], tape = %0) {torch.checkpoint = 0 : i64} : !torch.tensor<[3, 4], f32, "cpu", grad>
    %9 = torch.attach(@backward1, [%3], [%8, %arg0], [%7, %4], tape = %0, at = 3) {torch.checkpoint = 0 : i64} : !torch.tensor<[], f32, "cpu", grad>
    %10 = torch.write_back(%arg2, %1) : !torch.tensor<[4], f32, "cpu">
    %11 = torch.alias(%8, "aten.t.default") : !torch.tensor<[4, 3], f32, "cpu", grad>
    func.return %8, %11, %9 : !torch.tensor<[3, 4], f32, "cpu", grad>, !torch.tensor<[4, 3], f32, "cpu", grad>, !torch.tensor<[], f32, "cpu", grad>
  }
  func.func @forward(%arg0: !torch.tensor<[3, 4], f32, "cpu"> {torch.saved}, %arg1: !torch.tensor<[4, 4], f32, "cpu"> {torch.saved}, %arg2: !torch.tensor<[4], f32, "cpu">) -> (!torch.tensor<[4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[4, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">) {
    %0 = torch.aten.mm.default(%arg0, %arg1) {torch.checkpoint = 0 : i64} : !torch.tensor<[3, 4], f32, "cpu">
    %1 = prim.tanh(%0) {torch.checkpoint = 0 : i64} : !torch.tensor<[3, 4], f32, "cpu">
    %2 = prim.exp(%1) : !torch.tensor<[3, 4], f32, "cpu">
    %3 = fusion.region(%2, %arg2) {torch.strides = #torch.literal<[[4, 1], [1]]>, torch.result_strides = #torch.literal<[[1]]>, fusion.target = "c"} : !torch.tensor<[4], f32, "cpu"> {
    ^bb0(%4: !torch.tensor<[3, 4], f32, "cpu">, %5: !torch.tensor<[4], f32, "cpu">):
      %6 = prim.sum(%4, [0]) : !torch.tensor<[1, 4], f32, "cpu">
      %7 = prim.reshape(%6, [4]) : !torch.tensor<[4], f32, "cpu">
      %8 = prim.add(%5, %7) : !torch.tensor<[4], f32, "cpu">
      fusion.yield(%8)
    }
    %4 = prim.mul(%2, %arg0) : !torch.tensor<[3, 4], f32, "cpu">
    %5 = prim.sum(%4, [0, 1]) : !torch.tensor<[1, 1], f32, "cpu">
    %6 = prim.reshape(%5, []) : !torch.tensor<[], f32, "cpu">
    %7 = torch.result(%2, strides = [4, 1], saved = true) : !torch.tensor<[3, 4], f32, "cpu">
    %8 = torch.result(%6, strides = []) : !torch.tensor<[], f32, "cpu">
    %9 = torch.result(%3) : !torch.tensor<[4], f32, "cpu">
    func.return %9, %7, %8, %2, %1, %arg1, %arg0 : !torch.tensor<[4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[4, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">
  }
  func.func @backward(%0: !torch.tensor<[3, 4], f32, "cpu">, %1: !torch.tensor<[3, 4], f32, "cpu">, %arg1: !torch.tensor<[4, 4], f32, "cpu">, %arg0: !torch.tensor<[3, 4], f32, "cpu">, %grad: !torch.tensor<[3, 4], f32, "cpu">) -> (!torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[4, 4], f32, "cpu">) {
    %2 = prim.mul(%grad, %0) : !torch.tensor<[3, 4], f32, "cpu">
    %3 = prim.mul(%1, %1) : !torch.tensor<[3, 4], f32, "cpu">
    %4 = torch.constant(1) : !torch.scalar<i64, static>
    %5 = prim.sub(%4, %3) : !torch.tensor<[3, 4], f32, "cpu">
    %6 = prim.mul(%2, %5) : !torch.tensor<[3, 4], f32, "cpu">
    %7 = torch.aten.t.default(%arg1) : !torch.tensor<[4, 4], f32, "cpu">
    %8 = torch.aten.mm.default(%6, %7) : !torch.tensor<[3, 4], f32, "cpu">
    %9 = torch.aten.t.default(%arg0) : !torch.tensor<[4, 3], f32, "cpu">
    %10 = torch.aten.mm.default(%9, %6) : !torch.tensor<[4, 4], f32, "cpu">
    func.return %8, %10 : !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[4, 4], f32, "cpu">
  }
  func.func @backward1(%arg0: !torch.tensor<[3, 4], f32, "cpu">, %0: !torch.tensor<[3, 4], f32, "cpu">, %grad: !torch.tensor<[], f32, "cpu">) -> (!torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">) {
    %1 = prim.reshape(%grad, [1, 1]) : !torch.tensor<[1, 1], f32, "cpu">
    %2 = prim.broadcast(%1, [3, 4]) : !torch.tensor<[3, 4], f32, "cpu">
    %3 = prim.mul(%2, %arg0) : !torch.tensor<[3, 4], f32, "cpu">
    %4 = prim.mul(%2, %0) : !torch.tensor<[3, 4], f32, "cpu">
    func.return %3, %4 : !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">
  }
  func.func @reference(%0: !torch.tensor<[3, 4], f32, "cpu", grad>, %1: !torch.tensor<[4, 4], f32, "cpu", grad>) -> (!torch.tensor<[3, 4], f32, "cpu", grad>, !torch.tensor<[3, 4], f32, "cpu", grad>, !torch.tensor<[4, 4], f32, "cpu", grad>, !torch.tensor<[], f32, "cpu", grad>, !torch.tensor<[3, 4], f32, "cpu", grad>, !torch.tensor<[3, 4], f32, "cpu", grad>) attributes {torch.reference} {
    %2 = torch.aten.alias.default(%0) : !torch.tensor<[3, 4], f32, "cpu", grad>
    %3 = torch.aten.alias.default(%1) : !torch.tensor<[4, 4], f32, "cpu", grad>
    %4 = torch.aten.mm.default(%2, %3) {torch.checkpoint = 0 : i64} : !torch.tensor<[3, 4], f32, "cpu", grad>
    %5 = prim.tanh(%4) {torch.checkpoint = 0 : i64} : !torch.tensor<[3, 4], f32, "cpu", grad>
    %6 = prim.exp(%5) : !torch.tensor<[3, 4], f32, "cpu", grad>
    %7 = torch.aten.alias.default(%6) : !torch.tensor<[3, 4], f32, "cpu", grad>
    %8 = torch.aten.alias.default(%0) : !torch.tensor<[3, 4], f32, "cpu", grad>
    %9 = prim.mul(%7, %8) : !torch.tensor<[3, 4], f32, "cpu", grad>
    %10 = prim.sum(%9, [0, 1]) : !torch.tensor<[1, 1], f32, "cpu", grad>
    %11 = prim.reshape(%10, []) : !torch.tensor<[], f32, "cpu", grad>
    func.return %6, %2, %3, %11, %7, %8 : !torch.tensor<[3, 4], f32, "cpu", grad>, !torch.tensor<[3, 4], f32, "cpu", grad>, !torch.tensor<[4, 4], f32, "cpu", grad>, !torch.tensor<[], f32, "cpu", grad>, !torch.tensor<[3, 4], f32, "cpu", grad>, !torch.tensor<[3, 4], f32, "cpu", grad>
  }
}
