builtin.module {
  func.func @main(%arg0: !torch.tensor<[4, 256], f32, "cpu">, %arg1: !torch.tensor<[128, 256], f32, "cpu">, %arg2: !torch.tensor<[1], i64, "cpu">) -> !torch.tensor<[], f32, "cpu"> {
    %0 = prim.slice(%arg1, 0, 0, 1) : !torch.tensor<[1, 256], f32, "cpu">
    %1 = torch.aten.index_copy.default(%arg0, 0, %arg2, %0) {torch.strides = #torch.literal<[[256, 1], [1], [256, 1]]>} : !torch.tensor<[4, 256], f32, "cpu">
    %2, %3 = fusion.region(%arg1, %1) {torch.strides = #torch.literal<[[256, 1], [256, 1]]>, torch.result_strides = #torch.literal<[[256, 1], []]>, fusion.target = "triton"} : !torch.tensor<[128, 256], f32, "cpu">, !torch.tensor<[], f32, "cpu"> {
    ^bb0(%4: !torch.tensor<[128, 256], f32, "cpu">, %5: !torch.tensor<[4, 256], f32, "cpu">):
      %6 = torch.constant(0.5) : !torch.scalar<f64, static>
      %7 = prim.mul(%4, %6) : !torch.tensor<[128, 256], f32, "cpu">
      %8 = prim.sum(%7, [0, 1]) : !torch.tensor<[1, 1], f32, "cpu">
      %9 = prim.sum(%5, [0, 1]) : !torch.tensor<[1, 1], f32, "cpu">
      %10 = prim.reshape(%8, []) : !torch.tensor<[], f32, "cpu">
      %11 = prim.reshape(%9, []) : !torch.tensor<[], f32, "cpu">
      %12 = prim.add(%10, %11) : !torch.tensor<[], f32, "cpu">
      fusion.yield(%7, %12)
    }
    %4 = torch.result(%3, strides = []) : !torch.tensor<[], f32, "cpu">
    %5 = torch.result(%1) : !torch.tensor<[4, 256], f32, "cpu">
    %6 = torch.result(%2) : !torch.tensor<[128, 256], f32, "cpu">
    %7 = torch.write_back(%arg0, %5) : !torch.tensor<[4, 256], f32, "cpu">
    %8 = torch.write_back(%arg1, %6) : !torch.tensor<[128, 256], f32, "cpu">
    func.return %4 : !torch.tensor<[], f32, "cpu">
  }
}
