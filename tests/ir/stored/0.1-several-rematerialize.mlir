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
    %1 = prim.tanh(%0) {torch.checkpoint = 0 : i64} : !torch.tensor<[3, 4], f32, "cpu">
    %2 = prim.exp(%1) : !torch.tensor<[3, 4], f32, "cpu">
    %3 = prim.sum(%2, [0]) : !torch.tensor<[1, 4], f32, "cpu">
    %4 = prim.reshape(%3, [4]) : !torch.tensor<[4], f32, "cpu">
    %5 = prim.add(%arg2, %4) : !torch.tensor<[4], f32, "cpu">
    %6 = prim.mul(%2, %arg0) : !torch.tensor<[3, 4], f32, "cpu">
    %7 = prim.sum(%6, [0, 1]) : !torch.tensor<[1, 1], f32, "cpu">
    %8 = prim.reshape(%7, []) : !torch.tensor<[], f32, "cpu">
    %9 = torch.result(%2, strides = [4, 1], saved = true) : !torch.tensor<[3, 4], f32, "cpu">
    %10 = torch.result(%8, strides = []) : !torch.tensor<[], f32, "cpu">
    %11 = torch.result(%5) : !torch.tensor<[4], f32, "cpu">
    func.return %11, %9, %10, %1, %arg1, %arg0, %2 : !torch.tensor<[4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[4, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">
  }
  func.func @backward(%0: !torch.tensor<[3, 4], f32, "cpu">, %arg1: !torch.tensor<[4, 4], f32, "cpu">, %arg0: !torch.tensor<[3, 4], f32, "cpu">, %1: !torch.tensor<[3, 4], f32, "cpu">, %grad: !torch.tensor<[3, 4], f32, "cpu">) -> (!torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[4, 4], f32, "cpu">) {
    %2 = prim.exp(%0) : !torch.tensor<[3, 4], f32, "cpu">
    %3 = prim.mul(%grad, %2) : !torch.tensor<[3, 4], f32, "cpu">
    %4 = prim.mul(%0, %0) : !torch.tensor<[3, 4], f32, "cpu">
    %5 = torch.constant(1) : !torch.scalar<i64, static>
    %6 = prim.sub(%5, %4) : !torch.tensor<[3, 4], f32, "cpu">
    %7 = prim.mul(%3, %6) : !torch.tensor<[3, 4], f32, "cpu">
    %8 = prim.permute(%arg1, [1, 0]) : !torch.tensor<[4, 4], f32, "cpu">
    %9 = torch.aten.mm.default(%7, %8) : !torch.tensor<[3, 4], f32, "cpu">
    %10 = prim.permute(%arg0, [1, 0]) : !torch.tensor<[4, 3], f32, "cpu">
    %11 = torch.aten.mm.default(%10, %7) : !torch.tensor<[4, 4], f32, "cpu">
    func.return %9, %11 : !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[4, 4], f32, "cpu">
  }
  func.func @backward1(%0: !torch.tensor<[3, 4], f32, "cpu">, %arg0: !torch.tensor<[3, 4], f32, "cpu">, %1: !torch.tensor<[3, 4], f32, "cpu">, %grad: !torch.tensor<[], f32, "cpu">) -> (!torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">) {
    %2 = prim.broadcast(%grad, [3, 4]) : !torch.tensor<[3, 4], f32, "cpu">
    %3 = prim.exp(%0) : !torch.tensor<[3, 4], f32, "cpu">
    %4 = prim.mul(%2, %3) : !torch.tensor<[3, 4], f32, "cpu">
    %5 = prim.mul(%2, %arg0) : !torch.tensor<[3, 4], f32, "cpu">
    func.return %5, %4 : !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">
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
