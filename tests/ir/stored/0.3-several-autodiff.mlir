!f32_3x4_grad = !torch.tensor<[3, 4], f32, "cpu", grad>
!f32_4x4_grad = !torch.tensor<[4, 4], f32, "cpu", grad>
!f32_4 = !torch.tensor<[4], f32, "cpu">
!f32_4x3_grad = !torch.tensor<[4, 3], f32, "cpu", grad>
!f32_0d_grad = !torch.tensor<[], f32, "cpu", grad>
!f32_3x4 = !torch.tensor<[3, 4], f32, "cpu">
!f32_0d = !torch.tensor<[], f32, "cpu">
!f32_4x4 = !torch.tensor<[4, 4], f32, "cpu">
!f32_4x3 = !torch.tensor<[4, 3], f32, "cpu">
builtin.module attributes {torch.version = "0.3"} {
  func.func @main(%arg0: !f32_3x4_grad, %arg1: !f32_4x4_grad, %arg2: !f32_4) -> (!f32_3x4_grad, !f32_4x3_grad, !f32_0d_grad) {
    %0 = torch.tape(@reference, [%arg0, %arg1, %arg2]) {torch.checkpoint = 0 : i64} : !torch.tape
    %1, %2, %3, %4, %5, %6, %7 = torch.call(@forward, [%arg0, %arg1, %arg2]) {torch.checkpoint = 0 : i64} : !f32_4, !f32_3x4, !f32_0d, !f32_3x4, !f32_3x4, !f32_4x4, !f32_3x4
    %8 = torch.attach(@backward, [%2], [%arg0, %arg1], [%4, %5, %6, %7], tape = %0, own_results = [0], residuals = [9, 10, 1, 0]) {torch.checkpoint = 0 : i64} : !f32_3x4_grad
    %9 = torch.attach(@backward1, [%3], [%8, %arg0], [%4, %7], tape = %0, at = 3, residuals = [9, 0]) {torch.checkpoint = 0 : i64} : !f32_0d_grad
    %10 = torch.write_back(%arg2, %1) : !f32_4
    %11 = torch.alias(%8, "aten.t.default") : !f32_4x3_grad
    func.return %8, %11, %9 : !f32_3x4_grad, !f32_4x3_grad, !f32_0d_grad
  }
  func.func @forward(%arg0: !f32_3x4 {torch.saved}, %arg1: !f32_4x4 {torch.saved}, %arg2: !f32_4) -> (!f32_4, !f32_3x4, !f32_0d, !f32_3x4, !f32_3x4, !f32_4x4, !f32_3x4) {
    %0 = torch.aten.mm.default(%arg0, %arg1) {torch.checkpoint = 0 : i64} : !f32_3x4
    %1 = torch.aten.tanh.default(%0) {torch.checkpoint = 0 : i64} : !f32_3x4
    %2 = torch.aten.exp.default(%1) : !f32_3x4
    %3 = torch.aten.sum.dim_IntList(%2, [0]) : !f32_4
    %4 = torch.aten.add.Tensor(%arg2, %3) : !f32_4
    %5 = torch.aten.mul.Tensor(%2, %arg0) : !f32_3x4
    %6 = torch.aten.sum.default(%5) : !f32_0d
    %7 = torch.result(%2, strides = [4, 1], saved = true) : !f32_3x4
    %8 = torch.result(%6, strides = []) : !f32_0d
    %9 = torch.result(%4) : !f32_4
    func.return %9, %7, %8, %2, %1, %arg1, %arg0 : !f32_4, !f32_3x4, !f32_0d, !f32_3x4, !f32_3x4, !f32_4x4, !f32_3x4
  }
  func.func @backward(
    %0: !f32_3x4 {torch.shared},
    %1: !f32_3x4,
    %arg1: !f32_4x4 {torch.shared},
    %arg0: !f32_3x4 {torch.shared},
    %grad: !f32_3x4
  ) -> (!f32_3x4, !f32_4x4) {
    %2 = torch.aten.mul.Tensor(%grad, %0) : !f32_3x4
    %3 = torch.aten.tanh_backward.default(%2, %1) : !f32_3x4
    %4 = torch.aten.t.default(%arg1) : !f32_4x4
    %5 = torch.aten.mm.default(%3, %4) : !f32_3x4
    %6 = torch.aten.t.default(%arg0) : !f32_4x3
    %7 = torch.aten.mm.default(%6, %3) : !f32_4x4
    func.return %5, %7 : !f32_3x4, !f32_4x4
  }
  func.func @backward1(%0: !f32_3x4 {torch.shared}, %arg0: !f32_3x4 {torch.shared}, %grad: !f32_0d) -> (!f32_3x4, !f32_3x4) {
    %1 = torch.aten.expand.default(%grad, [3, 4]) : !f32_3x4
    %2 = torch.aten.mul.Tensor(%1, %0) : !f32_3x4
    %3 = torch.aten.mul.Tensor(%1, %arg0) : !f32_3x4
    func.return %3, %2 : !f32_3x4, !f32_3x4
  }
  func.func @reference(%0: !f32_3x4_grad, %1: !f32_4x4_grad, %2: !f32_4) -> (!f32_3x4_grad, !f32_3x4_grad, !f32_4x4_grad, !f32_0d_grad, !f32_3x4_grad, !f32_3x4_grad, !f32_3x4_grad, !f32_3x4_grad) attributes {torch.reference} {
    %3 = torch.aten.alias.default(%0) : !f32_3x4_grad
    %4 = torch.aten.alias.default(%1) : !f32_4x4_grad
    %5 = torch.aten.mm.default(%3, %4) {torch.checkpoint = 0 : i64} : !f32_3x4_grad
    %6 = torch.aten.tanh.default(%5) {torch.checkpoint = 0 : i64} : !f32_3x4_grad
    %7 = torch.aten.exp.default(%6) : !f32_3x4_grad
    %8 = torch.aten.alias.default(%7) : !f32_3x4_grad
    %9 = torch.aten.alias.default(%0) : !f32_3x4_grad
    %10 = torch.aten.mul.Tensor(%8, %9) : !f32_3x4_grad
    %11 = torch.aten.sum.default(%10) : !f32_0d_grad
    func.return %7, %3, %4, %11, %8, %9, %7, %6 : !f32_3x4_grad, !f32_3x4_grad, !f32_4x4_grad, !f32_0d_grad, !f32_3x4_grad, !f32_3x4_grad, !f32_3x4_grad, !f32_3x4_grad
  }
}
