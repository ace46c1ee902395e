builtin.module {
  func.func @main(%arg0: !torch.tensor<[4], f32, "cpu">, %arg1: !torch.tensor<[4], f32, "cpu">, %arg2: !torch.tensor<[4], f32, "cpu">) -> !torch.tensor<[4], f32, "cpu"> {
    %0, %1 = fusion.region(%arg1, %arg2) {torch.strides = #torch.literal<[[1], [1]]>, torch.result_strides = #torch.literal<[[1], [1]]>, fusion.target = "c"} : !torch.tensor<[4], f32, "cpu">, !torch.tensor<[4], f32, "cpu"> {
    ^bb0(%2: !torch.tensor<[4], f32, "cpu">, %3: !torch.tensor<[4], f32, "cpu">):
      %4 = prim.div(%2, %3) : !torch.tensor<[4], f32, "cpu">
      %5 = prim.mul(%2, %2) : !torch.tensor<[4], f32, "cpu">
      fusion.yield(%4, %5)
    }
    %2 = torch.constant(-0.5) : !torch.scalar<f64, static>
    %3 = torch.prims.fma.default(%0, %2, %arg0) {torch.strides = #torch.literal<[[1], none, [1]]>} : !torch.tensor<[4], f32, "cpu">
    %4 = torch.constant(0.25) : !torch.scalar<f64, static>
    %5 = torch.prims.fma.default(%1, %4, %3) {torch.strides = #torch.literal<[[1], none, [1]]>} : !torch.tensor<[4], f32, "cpu">
    %6 = fusion.region(%5) {torch.strides = #torch.literal<[[1]]>, torch.result_strides = #torch.literal<[[1]]>, fusion.target = "c"} : !torch.tensor<[4], f32, "cpu"> {
    ^bb0(%7: !torch.tensor<[4], f32, "cpu">):
      %8 = torch.constant(2) : !torch.scalar<i64, static>
      %9 = prim.mul(%7, %8) : !torch.tensor<[4], f32, "cpu">
      fusion.yield(%9)
    }
    %7 = torch.result(%6, strides = [1]) : !torch.tensor<[4], f32, "cpu">
    %8 = torch.result(%5) : !torch.tensor<[4], f32, "cpu">
    %9 = torch.write_back(%arg0, %8) : !torch.tensor<[4], f32, "cpu">
    func.return %7 : !torch.tensor<[4], f32, "cpu">
  }
}
