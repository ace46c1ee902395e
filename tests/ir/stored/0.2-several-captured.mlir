!f32_3x4_grad = !torch.tensor<[3, 4], f32, "cpu", grad>
!f32_4x4_grad = !torch.tensor<[4, 4], f32, "cpu", grad>
!f32_4 = !torch.tensor<[4], f32, "cpu">
!f32_4x3_grad = !torch.tensor<[4, 3], f32, "cpu", grad>
!f32_0d_grad = !torch.tensor<[], f32, "cpu", grad>
!f32_3x4 = !torch.tensor<[3, 4], f32, "cpu">
builtin.module attributes {torch.version = "0.2"} {
  func.func @main(%arg0: !f32_3x4_grad, %arg1: !f32_4x4_grad, %arg2: !f32_4) -> (!f32_3x4_grad, !f32_4x3_grad, !f32_0d_grad) {
    %0 = torch.checkpoint(%arg0, %arg1) : !f32_3x4_grad {
    ^bb0(%arg0_1: !f32_3x4_grad, %arg1_1: !f32_4x4_grad):
      %1 = torch.aten.mm.default(%arg0_1, %arg1_1) : !f32_3x4_grad
      %2 = torch.aten.tanh.default(%1) : !f32_3x4_grad
      torch.yield(%2)
    }
    %1 = torch.aten.exp.default(%0) : !f32_3x4_grad
    %2 = torch.aten.detach.default(%1) : !f32_3x4
    %3 = torch.aten.sum.dim_IntList(%2, [0]) : !f32_4
    %4 = torch.aten.add.Tensor(%arg2, %3) : !f32_4
    %5 = torch.aten.mul.Tensor(%1, %arg0) : !f32_3x4_grad
    %6 = torch.aten.sum.default(%5) : !f32_0d_grad
    %7 = torch.result(%1, strides = [4, 1]) : !f32_3x4_grad
    %8 = torch.result(%6, strides = []) : !f32_0d_grad
    %9 = torch.result(%4) : !f32_4
    %10 = torch.write_back(%arg2, %9) : !f32_4
    %11 = torch.alias(%7, "aten.t.default") : !f32_4x3_grad
    func.return %7, %11, %8 : !f32_3x4_grad, !f32_4x3_grad, !f32_0d_grad
  }
}
