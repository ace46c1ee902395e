!f32_4x256 = !torch.tensor<[4, 256], f32, "cpu">
!f32_128x256 = !torch.tensor<[128, 256], f32, "cpu">
!i64_1 = !torch.tensor<[1], i64, "cpu">
!f32_0d = !torch.tensor<[], f32, "cpu">
!f32_1x256 = !torch.tensor<[1, 256], f32, "cpu">
!f64_static = !torch.scalar<f64, static>
!f32_1x1 = !torch.tensor<[1, 1], f32, "cpu">
builtin.module attributes {torch.version = "0.3", mem.bufferized} {
  func.func @main(%arg0: !f32_4x256, %arg1: !f32_128x256, %arg2: !i64_1) -> !f32_0d {
    %0 = prim.slice(%arg1, 0, 0, 1) : !f32_1x256
    %1 = torch.aten.index_copy.default(%arg0, 0, %arg2, %0) {torch.strides = #torch.literal<[[256, 1], [1], [256, 1]]>, mem.in_place} : !f32_4x256
    mem.free(%arg2, %0)
    mem.commit()
    %2 = mem.reuse(%arg1, [256, 1]) : !f32_128x256
    %3 = mem.alloc([]) : !f32_0d
    %4, %5 = fusion.launch(@fused_mul_sum_add_0, [%arg1, %1], outs = [%2, %3])
        {torch.strides = #torch.literal<[[256, 1], [256, 1], none, none]>,
        torch.result_strides = #torch.literal<[[256, 1], []]>,
        fusion.overwrites = #torch.literal<[0, none]>} : !f32_128x256, !f32_0d
    mem.free(%2, %3)
    %6 = torch.result(%5, strides = []) : !f32_0d
    mem.free(%5)
    %7 = torch.result(%1) : !f32_4x256
    mem.free(%1)
    %8 = torch.result(%4) : !f32_128x256
    mem.free(%4)
    %9 = torch.write_back(%arg0, %7) : !f32_4x256
    %10 = torch.write_back(%arg1, %8) : !f32_128x256
    func.return %6 : !f32_0d
  }
  fusion.kernel(@fused_mul_sum_add_0, strides = [[256, 1], [256, 1]], result_strides = [[256, 1], []]) {fusion.target = "c", fusion.stage = "hoist"} {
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
      %tmp_1 = loop.alloc(1) : !loop.buffer<f32>
      %team = loop.team(128, 32768, 32768) : !loop.value<index>
      %team_1 = loop.team(1, 1024, 32768) : !loop.value<index>
      %running = loop.alloc(%team * 64) : !loop.buffer<f64>
      loop.spawn(%team) {
      ^bb0(%thread: !loop.value<index>):
        loop.parallel(1) {
        ^bb0(%i: !loop.value<index>):
          %9 = loop.constant(0) : !loop.value<f64>
          loop.store(%running, %i + %thread * 64, %9)
        }
        %10, %11 = loop.share(128, %thread, %team) : !loop.value<index>, !loop.value<index>
        %12 = loop.constant(0.5) : !loop.value<f32>
        loop.for(128, start = %10, stops = [%11]) {
        ^bb0(%row: !loop.value<index>):
          %total = loop.parallel(256, reductions = ["sum"]) : !loop.value<f64> {
          ^bb0(%i_1: !loop.value<index>):
            %13 = loop.load(%in0, %row * 256 + %i_1) : !loop.value<f32>
            %14 = loop.mul(%13, %12) : !loop.value<f32>
            loop.store(%out0, %row * 256 + %i_1, %14)
            %15 = loop.cast(%14) : !loop.value<f64>
            loop.yield([%15])
          }
          %16 = loop.load(%running, %thread * 64) : !loop.value<f64>
          %17 = loop.add(%16, %total) : !loop.value<f64>
          loop.store(%running, %thread * 64, %17)
        }
      }
      loop.for(128, start = 1, stops = [%team]) {
      ^bb0(%thread_1: !loop.value<index>):
        loop.parallel(1) {
        ^bb0(%i_2: !loop.value<index>):
          %18 = loop.load(%running, %i_2 + %thread_1 * 64) : !loop.value<f64>
          %19 = loop.load(%running, %i_2) : !loop.value<f64>
          %20 = loop.add(%19, %18) : !loop.value<f64>
          loop.store(%running, %i_2, %20)
        }
      }
      loop.parallel(1) {
      ^bb0(%i_3: !loop.value<index>):
        %21 = loop.load(%running, %i_3) : !loop.value<f64>
        %22 = loop.cast(%21) : !loop.value<f32>
        loop.store(%tmp, %i_3, %22)
      }
      loop.spawn(%team_1) {
      ^bb0(%thread_2: !loop.value<index>):
        %23, %24 = loop.share(1, %thread_2, %team_1) : !loop.value<index>, !loop.value<index>
        loop.parallel(1, start = %23, stops = [%24]) {
        ^bb0(%row_1: !loop.value<index>):
          %total_1 = loop.parallel(1024, reductions = ["sum"]) : !loop.value<f64> {
          ^bb0(%i_4: !loop.value<index>):
            %25 = loop.load(%in1, %i_4) : !loop.value<f32>
            %26 = loop.cast(%25) : !loop.value<f64>
            loop.yield([%26])
          }
          %27 = loop.cast(%total_1) : !loop.value<f32>
          loop.store(%tmp_1, 0, %27)
          %28 = loop.load(%tmp, 0) : !loop.value<f32>
          %29 = loop.load(%tmp_1, 0) : !loop.value<f32>
          %30 = loop.add(%28, %29) : !loop.value<f32>
          loop.store(%out1, 0, %30)
        }
      }
    }
  }
}
