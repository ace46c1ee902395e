builtin.module {
  func.func @main(%arg0: !torch.tensor<[2, 1, 16, 8], f32, "cpu", grad>, %arg1: !torch.tensor<[1024, 8], f32, "cpu", grad>, %arg2: !torch.tensor<[32], i64, "cpu">) -> !torch.tensor<[], f32, "cpu", grad> {
    %0 = torch.aten.ones.default([16, 16], dtype = bool, device = device("cpu"), pin_memory = false) : !torch.tensor<[16, 16], bool, "cpu">
    %1 = torch.aten.tril.default(%0) {torch.strides = #torch.literal<[[16, 1]]>} : !torch.tensor<[16, 16], bool, "cpu">
    %2 = torch.aten.detach.default(%arg0) : !torch.tensor<[2, 1, 16, 8], f32, "cpu">
    %3 = torch.aten.round.default(%2) : !torch.tensor<[2, 1, 16, 8], f32, "cpu">
    %4 = torch.attach(@custom_backward, [%3], [%arg0], [%arg0]) : !torch.tensor<[2, 1, 16, 8], f32, "cpu", grad>
    %5 = torch.constant(-inf) : !torch.scalar<f64, static>
    %6 = torch.aten.scalar_tensor.default(%5, dtype = f32, device = device("cpu")) : !torch.tensor<[], f32, "cpu">
    %7 = torch.constant(0.0) : !torch.scalar<f64, static>
    %8 = torch.aten.scalar_tensor.default(%7, dtype = f32, layout = strided, device = device("cpu")) : !torch.tensor<[], f32, "cpu">
    %9 = torch.aten.where.self(%1, %8, %6) : !torch.tensor<[16, 16], f32, "cpu">
    %10, %11 = torch.aten._scaled_dot_product_flash_attention_for_cpu.default(%arg0, %4, %arg0, attn_mask = %9) {torch.strides = #torch.literal<[[128, 128, 8, 1], [128, 128, 8, 1], [128, 128, 8, 1], [16, 1]]>} : !torch.tensor<[2, 1, 16, 8], f32, "cpu", grad>, !torch.tensor<[2, 1, 16], f32, "cpu">
    %12 = torch.aten.view.default(%10, [32, 8]) : !torch.tensor<[32, 8], f32, "cpu", grad>
    %13 = torch.aten.linear.default(%12, %arg1) : !torch.tensor<[32, 1024], f32, "cpu", grad>
    %14 = torch.aten._log_softmax.default(%13, 1, false) {torch.strides = #torch.literal<[[1024, 1]]>} : !torch.tensor<[32, 1024], f32, "cpu", grad>
    %15, %16 = torch.aten.nll_loss_forward.default(%14, %arg2, none, 1, -100) {torch.strides = #torch.literal<[[1024, 1], [1]]>} : !torch.tensor<[], f32, "cpu", grad>, !torch.tensor<[], f32, "cpu">
    %17 = torch.result(%15, strides = []) : !torch.tensor<[], f32, "cpu", grad>
    func.return %17 : !torch.tensor<[], f32, "cpu", grad>
  }
  func.func @custom_backward(%0: !torch.tensor<[2, 1, 16, 8], f32, "cpu">, %1: !torch.tensor<[2, 1, 16, 8], f32, "cpu">) -> !torch.tensor<[2, 1, 16, 8], f32, "cpu"> {
    %2 = torch.aten.mul.Tensor(%1, %0) : !torch.tensor<[2, 1, 16, 8], f32, "cpu">
    func.return %2 : !torch.tensor<[2, 1, 16, 8], f32, "cpu">
  }
}
