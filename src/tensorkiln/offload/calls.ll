; Destroys a state that calls.py has laid out. `owned` lists the words that hold an object, with
; what destroys each.

declare ptr @calloc(i64, i64)
declare void @free(ptr)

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
