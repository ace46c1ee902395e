!f32_4x256 = !torch.tensor<[4, 256], f32, "cpu">
!f32_128x256 = !torch.tensor<[128, 256], f32, "cpu">
!i64_1 = !torch.tensor<[1], i64, "cpu">
!f32_0d = !torch.tensor<[], f32, "cpu">
!f32_1x256 = !torch.tensor<[1, 256], f32, "cpu">
!f64_static = !torch.scalar<f64, static>
!f32_1x1 = !torch.tensor<[1, 1], f32, "cpu">
builtin.module attributes {torch.version = "0.2", mem.bufferized} {
  func.func @main(%arg0: !f32_4x256, %arg1: !f32_128x256, %arg2: !i64_1) -> !f32_0d {
    %0 = prim.slice(%arg1, 0, 0, 1) : !f32_1x256
    %1 = torch.aten.index_copy.default(%arg0, 0, %arg2, %0) {torch.strides = #torch.literal<[[256, 1], [1], [256, 1]]>, mem.in_place} : !f32_4x256
    mem.free(%arg2, %0)
    %2 = mem.alloc([256, 1]) : !f32_128x256
    %3 = mem.alloc([]) : !f32_0d
    %4, %5 = fusion.launch(@fused_mul_sum_add_0, [%arg1, %1], outs = [%2, %3]) {torch.strides = #torch.literal<[[256, 1], [256, 1], none, none]>, torch.result_strides = #torch.literal<[[256, 1], []]>} : !f32_128x256, !f32_0d
    mem.free(%2, %3)
    %6 = torch.result(%5, strides = []) : !f32_0d
    mem.free(%5)
    %7 = torch.result(%1) : !f32_4x256
    mem.free(%1)
    %8 = torch.result(%4) : !f32_128x256
    mem.free(%4)
    mem.commit()
    %9 = torch.write_back(%arg0, %7) : !f32_4x256
    %10 = torch.write_back(%arg1, %8) : !f32_128x256
    func.return %6 : !f32_0d
  }
  fusion.kernel(@fused_mul_sum_add_0, strides = [[256, 1], [256, 1]], result_strides = [[256, 1], []]) {fusion.target = "triton", fusion.stage = "insert-barriers"} {
  ^bb0(%0: !f32_128x256, %1: !f32_4x256):
    %2 = torch.constant(0.5) : !f64_static
    %3 = prim.mul(%0, %2) : !f32_128x256
    %4 = prim.sum(%3, [0, 1]) : !f32_1x1
    %5 = prim.sum(%1, [0, 1]) : !f32_1x1
    %6 = prim.reshape(%4, []) : !f32_0d
    %7 = prim.reshape(%5, []) : !f32_0d
    %8 = prim.add(%6, %7) : !f32_0d
    fusion.yield(%3, %8)
  } {
    loop.kernel() {
    ^bb0(
      %in0: !loop.buffer<f32>,
      %in1: !loop.buffer<f32>,
      %out0: !loop.buffer<f32>,
      %out1: !loop.buffer<f32>
    ):
      %tmp = loop.alloc(1) : !loop.buffer<f32>
      %parts = loop.alloc(4) : !loop.buffer<f32>
      loop.spawn(4, warps = 8) {
      ^bb0(%program: !loop.value<index>):
        %9 = loop.index(%program) : !loop.value<index>
        %10 = loop.constant(0) : !loop.value<f32, [1, 2048]>
        %11 = loop.for(32768, start = %program * 2048, step = 8192, carried = [%10]) : !loop.value<f32, [1, 2048]> {
        ^bb0(%tile: !loop.value<index>, %running: !loop.value<f32, [1, 2048]>):
          %12 = loop.range(1) : !loop.value<index, [1, 2048]>
          %column = loop.index(%tile + %12) : !loop.value<index, [1, 2048]>
          %13 = loop.load(%in0, %column) : !loop.value<f32, [1, 2048]>
          %14 = loop.constant(0.5) : !loop.value<f32>
          %15 = loop.mul(%13, %14) : !loop.value<f32, [1, 2048]>
          loop.store(%out0, %column, %15)
          %16 = loop.add(%running, %15) : !loop.value<f32, [1, 2048]>
          loop.yield([%16])
        }
        %total = loop.reduce(%11, "sum", 1) : !loop.value<f32, [1, 1]>
        loop.store(%parts, %9, %total)
      }
      loop.spawn(1, warps = 1) {
      ^bb0(%program_1: !loop.value<index>):
        %column_1 = loop.range(1) : !loop.value<index, [1, 4]>
        %row = loop.range(0) : !loop.value<index, [1, 1]>
        %17 = loop.constant(0) : !loop.value<f32, [1, 4]>
        %18 = loop.load(%parts, %column_1) : !loop.value<f32, [1, 4]>
        %19 = loop.add(%17, %18) : !loop.value<f32, [1, 4]>
        %total_1 = loop.reduce(%19, "sum", 1) : !loop.value<f32, [1, 1]>
        loop.store(%tmp, %row, %total_1)
      }
      loop.spawn(1, warps = 4) {
      ^bb0(%program_2: !loop.value<index>):
        %column_2 = loop.range(1) : !loop.value<index, [1, 1024]>
        %row_1 = loop.range(0) : !loop.value<index, [1, 1]>
        %20 = loop.constant(0) : !loop.value<f32, [1, 1024]>
        %21 = loop.load(%in1, %column_2) : !loop.value<f32, [1, 1024]>
        %22 = loop.add(%20, %21) : !loop.value<f32, [1, 1024]>
        %total_2 = loop.reduce(%22, "sum", 1) : !loop.value<f32, [1, 1]>
        %23 = loop.load(%tmp, 0) : !loop.value<f32>
        %24 = loop.add(%23, %total_2) : !loop.value<f32, [1, 1]>
        loop.store(%out1, %row_1, %24)
      }
    }
  }
}
