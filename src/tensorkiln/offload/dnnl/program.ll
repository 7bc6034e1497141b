; What every region has beside the `build` and `compute` that program.py writes. Its state is an
; array of words, and `owned` lists the words that hold an object, with what destroys each.

declare i32 @omp_get_max_threads()
declare void @omp_set_num_threads(i32)
declare ptr @calloc(i64, i64)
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

define internal void @release(ptr %state) #0 {
entry:
  br label %visit
visit:
  %count = phi i64 [$OWNED, %entry], [%number, %next]
  %number = sub i64 %count, 1
  %word.at = getelementptr { i64, ptr }, ptr @owned, i64 %number, i32 0
  %destroy.at = getelementptr { i64, ptr }, ptr @owned, i64 %number, i32 1
  %word = load i64, ptr %word.at
  %object.at = getelementptr ptr, ptr %state, i64 %word
  %object = load ptr, ptr %object.at
  %absent = icmp eq ptr %object, null
  br i1 %absent, label %next, label %call
call:
  %destroy = load ptr, ptr %destroy.at
  call void %destroy(ptr %object)
  br label %next
next:
  %more = icmp ne i64 %number, 0
  br i1 %more, label %visit, label %done
done:
  call void @free(ptr %state)
  ret void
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
