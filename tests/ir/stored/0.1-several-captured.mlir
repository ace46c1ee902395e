builtin.module {
  func.func @main(%arg0: !torch.tensor<[3, 4], f32, "cpu", grad>, %arg1: !torch.tensor<[4, 4], f32, "cpu", grad>, %arg2: !torch.tensor<[4], f32, "cpu">) -> (!torch.tensor<[3, 4], f32, "cpu", grad>, !torch.tensor<[4, 3], f32, "cpu", grad>, !torch.tensor<[], f32, "cpu", grad>) {
    %0 = torch.aten.mm.default(%arg0, %arg1) {torch.checkpoint = 0 : i64} : !torch.tensor<[3, 4], f32, "cpu", grad>
    %1 = torch.aten.tanh.default(%0) {torch.checkpoint = 0 : i64} : !torch.tensor<[3, 4], f32, "cpu", grad>
    %2 = torch.aten.exp.default(%1) : !torch.tensor<[3, 4], f32, "cpu", grad>
    %3 = torch.aten.detach.default(%2) : !torch.tensor<[3, 4], f32, "cpu">
    %4 = torch.aten.sum.dim_IntList(%3, [0]) : !torch.tensor<[4], f32, "cpu">
    %5 = torch.aten.add.Tensor(%arg2, %4) : !torch.tensor<[4], f32, "cpu">
    %6 = torch.aten.mul.Tensor(%2, %arg0) : !torch.tensor<[3, 4], f32, "cpu", grad>
    %7 = torch.aten.sum.default(%6) : !torch.tensor<[], f32, "cpu", grad>
    %8 = torch.result(%2, strides = [4, 1]) : !torch.tensor<[3, 4], f32, "cpu", grad>
    %9 = torch.result(%7, strides = []) : !torch.tensor<[], f32, "cpu", grad>
    %10 = torch.result(%5) : !torch.tensor<[4], f32, "cpu">
    %11 = torch.write_back(%arg2, %10) : !torch.tensor<[4], f32, "cpu">
    %12 = torch.alias(%8, "aten.t.default") : !torch.tensor<[4, 3], f32, "cpu", grad>
    func.return %8, %12, %9 : !torch.tensor<[3, 4], f32, "cpu", grad>, !torch.tensor<[4, 3], f32, "cpu", grad>, !torch.tensor<[], f32, "cpu", grad>
  }
}
