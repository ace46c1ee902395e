// RUN: ir-opt %s -p pad-products | filecheck %s

!x = !torch.tensor<[s0, 768], bf16, "cuda:0">
!w = !torch.tensor<[50257, 768], bf16, "cuda:0">
!b = !torch.tensor<[50257], bf16, "cuda:0">
!logits = !torch.tensor<[s0, 50257], bf16, "cuda:0">
!swapped = !torch.tensor<[50257, s0], bf16, "cuda:0">
!row = !torch.tensor<[1, 768], bf16, "cuda:0">
!scores = !torch.tensor<[1, 50257], bf16, "cuda:0">
!wide = !torch.tensor<[1001, 1001], f32, "cuda:0">
!host = !torch.tensor<[1001, 1001], bf16, "cpu">

builtin.module attributes {torch.hints = {s0 = 1024 : i64}} {
  // A kernel reads the slice as it lies.
  // CHECK-LABEL: @main
  // CHECK: %[[W:.*]] = prim.pad(%w, 0, 0, 7,
  // CHECK: %[[B:.*]] = prim.pad(%b, 0, 0, 7,
  // CHECK-NEXT: %[[Y:.*]] = torch.aten.linear.default(%x, %[[W]], bias = %[[B]]) : !bf16_s0x50264
  // CHECK-NEXT: %[[CUT:.*]] = prim.slice(%[[Y]], 1, 0, 50257)
  // CHECK-NEXT: prim.cast(%[[CUT]], f32)
  func.func @main(%x: !x, %w: !w, %b: !b) -> !torch.tensor<[s0, 50257], f32, "cuda:0"> {
    %0 = torch.aten.linear.default(%x, %w, %b) : !logits
    %1 = prim.cast(%0, f32) : !torch.tensor<[s0, 50257], f32, "cuda:0">
    func.return %1 : !torch.tensor<[s0, 50257], f32, "cuda:0">
  }

  // CHECK-LABEL: @a_result_gets_memory_of_its_own
  // CHECK: %[[PART:.*]] = prim.slice
  // CHECK: %[[COPY:.*]] = prim.pad(%[[PART]], 0, 0, 0,
  // CHECK-NEXT: torch.result(%[[COPY]]
  func.func @a_result_gets_memory_of_its_own(%x: !x, %w: !w) -> !logits {
    %0 = torch.aten.linear.default(%x, %w) : !logits
    %1 = torch.result(%0) : !logits
    func.return %1 : !logits
  }

  // The weight's gradient is the first rows of a product, so it needs no copy.
  // CHECK-LABEL: @both_gradients_share_a_pad
  // CHECK: %[[G:.*]] = prim.pad(%grad, 1, 0, 7,
  // CHECK: %[[WEIGHT:.*]] = prim.pad(%w, 0, 0, 7,
  // CHECK-NEXT: %[[DX:.*]] = torch.aten.mm.default(%[[G]], %[[WEIGHT]])
  // CHECK-NEXT: %[[T:.*]] = prim.permute(%[[G]], [1, 0])
  // CHECK-NEXT: %[[ALL:.*]] = torch.aten.mm.default(%[[T]], %x)
  // CHECK-NEXT: %[[DW:.*]] = prim.slice(%[[ALL]], 0, 0, 50257)
  // CHECK-NEXT: return %[[DX]], %[[DW]]
  func.func @both_gradients_share_a_pad(%x: !x, %w: !w, %grad: !logits) -> (!x, !w) {
    %0 = torch.aten.mm.default(%grad, %w) : !x
    %1 = prim.permute(%grad, [1, 0]) : !swapped
    %2 = torch.aten.mm.default(%1, %x) : !w
    func.return %0, %2 : !x, !w
  }

  // One row, single precision, and the CPU.
  // CHECK-LABEL: @left_alone
  // CHECK-NOT: prim.pad
  // CHECK: return
  func.func @left_alone(%row: !row, %w: !w, %a: !wide, %c: !host) -> (!scores, !wide, !host) {
    %0 = torch.aten.linear.default(%row, %w) : !scores
    %1 = torch.aten.mm.default(%a, %a) : !wide
    %2 = torch.aten.mm.default(%c, %c) : !host
    func.return %0, %1, %2 : !scores, !wide, !host
  }
}
