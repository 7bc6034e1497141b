
; What support.ll needs of an x86-64 processor.

declare void @llvm.x86.sse2.pause()
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)

define internal void @pause() #0 {
  call void @llvm.x86.sse2.pause()
  ret void
}

; MXCSR, without the six flags that only record what has happened.
define internal i64 @float_mode() #0 {
  %register.at = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %register.at)
  %register = load i32, ptr %register.at
  %controls = and i32 %register, -64
  %mode = zext i32 %controls to i64
  ret i64 %mode
}

define internal void @set_float_mode(i64 %mode) #0 {
  %register.at = alloca i32
  %register = trunc i64 %mode to i32
  store i32 %register, ptr %register.at
  call void @llvm.x86.sse.ldmxcsr(ptr %register.at)
  ret void
}
