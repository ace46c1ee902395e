builtin.module {
  func.func @main(%arg0: !torch.tensor<[3, 4], f32, "cpu", grad>, %arg1: !torch.tensor<[4, 4], f32, "cpu", grad>, %arg2: !torch.tensor<[4], f32, "cpu">) -> (!torch.tensor<[3, 4], f32, "cpu", grad>, !torch.tensor<[4, 3], f32, "cpu", grad>, !torch.tensor<[], f32, "cpu", grad>) {
    %0 = torch.tape(@reference, [%arg0, %arg1]) {torch.checkpoint = 0 : i64} : !torch.tape
    %1, %2, %3, %4, %5, %6, %7 = torch.call(@forward, [%arg0, %arg1, %arg2]) {torch.checkpoint = 0 : i64} : !torch.tensor<[4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[4, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">
    %8 = torch.attach(@backward, [%2], [%arg0, %arg1], [%4, %5, %6, %7], tape = %0) {torch.checkpoint = 0 : i64} : !torch.tensor<[3, 4], f32, "cpu", grad>
    %9 = torch.attach(@backward1, [%3], [%8, %arg0], [%4, %7], tape = %0, at = 3) {torch.checkpoint = 0 : i64} : !torch.tensor<[], f32, "cpu", grad>
    %10 = torch.write_back(%arg2, %1) : !torch.tensor<[4], f32, "cpu">
    %11 = torch.alias(%8, "aten.t.default") : !torch.tensor<[4, 3], f32, "cpu", grad>
    func.return %8, %11, %9 : !torch.tensor<[3, 4], f32, "cpu", grad>, !torch.tensor<[4, 3], f32, "cpu", grad>, !torch.tensor<[], f32, "cpu", grad>
  }
  func.func @forward(%arg0: !torch.tensor<[3, 4], f32, "cpu"> {torch.saved}, %arg1: !torch.tensor<[4, 4], f32, "cpu"> {torch.saved}, %arg2: !torch.tensor<[4], f32, "cpu">) -> (!torch.tensor<[4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[4, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">) {
    %0 = torch.aten.mm.default(%arg0, %arg1) {torch.checkpoint = 0 : i64} : !torch.tensor<[3, 4], f32, "cpu">
    %1 = torch.aten.tanh.default(%0) {torch.checkpoint = 0 : i64} : !torch.tensor<[3, 4], f32, "cpu">
    %2 = torch.aten.exp.default(%1) : !torch.tensor<[3, 4], f32, "cpu">
    %3 = torch.aten.sum.dim_IntList(%2, [0]) : !torch.tensor<[4], f32, "cpu">
    %4 = torch.aten.add.Tensor(%arg2, %3) : !torch.tensor<[4], f32, "cpu">
    %5 = torch.aten.mul.Tensor(%2, %arg0) : !torch.tensor<[3, 4], f32, "cpu">
    %6 = torch.aten.sum.default(%5) : !torch.tensor<[], f32, "cpu">
    %7 = torch.result(%2, strides = [4, 1], saved = true) : !torch.tensor<[3, 4], f32, "cpu">
    %8 = torch.result(%6, strides = []) : !torch.tensor<[], f32, "cpu">
    %9 = torch.result(%4) : !torch.tensor<[4], f32, "cpu">
    func.return %9, %7, %8, %2, %1, %arg1, %arg0 : !torch.tensor<[4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[4, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">
  }
  func.func @backward(%0: !torch.tensor<[3, 4], f32, "cpu">, %1: !torch.tensor<[3, 4], f32, "cpu">, %arg1: !torch.tensor<[4, 4], f32, "cpu">, %arg0: !torch.tensor<[3, 4], f32, "cpu">, %grad: !torch.tensor<[3, 4], f32, "cpu">) -> (!torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[4, 4], f32, "cpu">) {
    %2 = torch.aten.mul.Tensor(%grad, %0) : !torch.tensor<[3, 4], f32, "cpu">
    %3 = torch.aten.tanh_backward.default(%2, %1) : !torch.tensor<[3, 4], f32, "cpu">
    %4 = torch.aten.t.default(%arg1) : !torch.tensor<[4, 4], f32, "cpu">
    %5 = torch.aten.mm.default(%3, %4) : !torch.tensor<[3, 4], f32, "cpu">
    %6 = torch.aten.t.default(%arg0) : !torch.tensor<[4, 3], f32, "cpu">
    %7 = torch.aten.mm.default(%6, %3) : !torch.tensor<[4, 4], f32, "cpu">
    func.return %5, %7 : !torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[4, 4], f32, "cpu">
  }
  func.func @backward1(%0: !torch.tensor<[3, 4], f32, "cpu">, %arg0: !torch.tensor<[3, 4], f32, "cpu">, %grad: !torch.tensor<[], f32, "cpu">) -> (!torch.tensor<[3, 4], f32, "cpu">, !torch.tensor<[3, 4], f32, "cpu">) {
    %1 = torch.aten.expand.default(%grad, [3, 4]) : !torch.tensor<[3, 4], f32, "cpu">
    %2 = torch.aten.mul.Tensor(%1, %0) : !torch.tensor<[3, 4], f32, "cpu">
    %3 = torch.aten.mul.Tensor(%1, %arg0) : !torch.tensor<[3, 4], f32, "cpu">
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
