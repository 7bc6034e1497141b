; What every region has beside the `build` and `compute` that program.py writes.

declare i32 @omp_get_max_threads()
declare void @omp_set_num_threads(i32)
declare i32 @dnnl_memory_set_data_handle(ptr, ptr)
declare i32 @dnnl_primitive_execute(ptr, ptr, i32, ptr)

define internal i64 @prepare(ptr %state.at, ptr %description, ptr %tensors, i64 %threads) #0 {
  %state = call ptr @calloc(i64 $WORDS, i64 8)
  store ptr %state, ptr %state.at
  %failed = icmp eq ptr %state, null
  br i1 %failed, label %refuse, label %go
refuse:
  ret i64 $OUT_OF_MEMORY
go:
  %status = call i64 @on_threads(ptr @build, ptr %state, ptr %tensors, i64 %threads)
  ret i64 %status
}

define internal i64 @run(ptr %state, ptr %tensors, i64 %threads) #0 {
  %status = call i64 @on_threads(ptr @compute, ptr %state, ptr %tensors, i64 %threads)
  ret i64 %status
}

; The number of threads is a setting of the calling thread, which other code may rely on.
define internal i64 @on_threads(ptr %function, ptr %state, ptr %tensors, i64 %threads) #0 {
  %before = call i32 @omp_get_max_threads()
  %wanted = trunc i64 %threads to i32
  call void @omp_set_num_threads(i32 %wanted)
  %status = call i32 %function(ptr %state, ptr %tensors)
  call void @omp_set_num_threads(i32 %before)
  %wide = zext i32 %status to i64
  ret i64 %wide
}

; A reorder that turned out not to be needed has no memory and no primitive.
define internal i32 @bind(ptr %memory, ptr %address) noinline #0 {
  %absent = icmp eq ptr %memory, null
  br i1 %absent, label %skip, label %go
skip:
  ret i32 0
go:
  %status = call i32 @dnnl_memory_set_data_handle(ptr %memory, ptr %address)
  ret i32 %status
}

define internal i32 @execute(ptr %primitive, ptr %stream, i32 %count, ptr %arguments) noinline #0 {
  %absent = icmp eq ptr %primitive, null
  br i1 %absent, label %skip, label %go
skip:
  ret i32 0
go:
  %status = call i32 @dnnl_primitive_execute(ptr %primitive, ptr %stream, i32 %count, ptr %arguments)
  ret i32 %status
}
