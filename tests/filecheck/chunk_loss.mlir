// RUN: ir-opt %s -p chunk-loss,decompose | filecheck %s

!x = !torch.tensor<[64, 8], f32, "cpu">
!w = !torch.tensor<[2048, 8], f32, "cpu">
!labels = !torch.tensor<[64], i64, "cpu">
!logits = !torch.tensor<[64, 2048], f32, "cpu">
!number = !torch.tensor<[], f32, "cpu">

// CHECK-LABEL: @loss_alone
// CHECK-NOT: torch.aten.linear
// CHECK: %[[FIRST:[^ ]*]] = func.call @chunk(
// CHECK: %[[SECOND:[^ ]*]] = func.call @chunk(
// CHECK-NEXT: torch.aten.cat.default([%[[FIRST]], %[[SECOND]]]) {torch.library_call} : !f32_64x1
func.func @loss_alone(%x: !x, %w: !w, %labels: !labels) -> !number {
  %0 = torch.aten.linear.default(%x, %w) : !logits
  %1 = torch.aten._log_softmax.default(%0, 1, false) : !logits
  %2, %3 = torch.aten.nll_loss_forward.default(%1, %labels, none, 1, -100) : !number, !number
  func.return %2 : !number
}

// CHECK-LABEL: @logits_are_returned
// CHECK: torch.aten.linear.default(%x, %w) : !f32_64x2048
// CHECK-NOT: func.call
func.func @logits_are_returned(%x: !x, %w: !w, %labels: !labels) -> (!number, !logits) {
  %0 = torch.aten.linear.default(%x, %w) : !logits
  %1 = torch.aten._log_softmax.default(%0, 1, false) : !logits
  %2, %3 = torch.aten.nll_loss_forward.default(%1, %labels, none, 1, -100) : !number, !number
  func.return %2, %0 : !number, !logits
}

// CHECK-LABEL: func.func @chunk
// CHECK: torch.aten.linear.default({{.*}}) : !f32_32x2048
// CHECK: %[[PICKED:[^ ]*]] = prim.gather({{.*}}) : !f32_32x1
// CHECK-NEXT: func.return %[[PICKED]]
