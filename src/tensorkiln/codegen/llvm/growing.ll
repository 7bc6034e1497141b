
; The state that grows in place. This file continues support.ll.

%holder = type { ptr, i64, i64, i64, i64 }  ; The words of `abi.Holder`.

declare ptr @mmap(ptr, i64, i32, i32, i32, i64)
declare ptr @mremap(ptr, i64, i64, i32, ...)
declare ptr @memcpy(ptr, ptr, i64)

; Returns memory of `bytes` that starts with the `held` bytes of a state, or null if there is none.
; The caller will leave the first `kept` of them as they are.
;
; Without a holder, the state is copied from `past` to a slot. With one it is there already, and the
; mapping is enlarged, which copies nothing and takes no memory until its pages are written.
define ptr @tk_grow(ptr %context, i64 %slot, ptr %holder, ptr %past, i64 %kept, i64 %held, i64 %bytes) #0 {
entry:
  %lent = icmp ne ptr %holder, null
  br i1 %lent, label %check, label %reserve
reserve:
  %reserved = call ptr @tk_reserve(ptr %context, i64 %slot, i64 %bytes)
  %given = icmp ne ptr %reserved, null
  br i1 %given, label %copy, label %refuse
copy:
  call ptr @memcpy(ptr %reserved, ptr %past, i64 %held)
  ret ptr %reserved
check:
  %absurd = icmp ugt i64 %bytes, $MOST_BYTES
  br i1 %absurd, label %refuse, label %measure
refuse:
  ret ptr null
measure:
  %capacity.at = getelementptr %holder, ptr %holder, i64 0, i32 1
  %old = load ptr, ptr %holder
  %capacity = load i64, ptr %capacity.at
  %at.risk = sub i64 %held, %kept
  %needed = add i64 %bytes, %at.risk
  %fits = icmp ult i64 %needed, %capacity
  br i1 %fits, label %roomy, label %enlarge
enlarge:
  %twice = shl i64 %needed, 1
  %huge = icmp uge i64 %needed, $HUGE_STATE_BYTES
  %mask = select i1 %huge, i64 $HUGE_PAGE_MASK, i64 $PAGE_MASK
  %last = or i64 %twice, %mask
  %size = add i64 %last, 1
  %first = icmp eq ptr %old, null
  br i1 %first, label %map, label %remap
map:
  %mapped = call ptr @mmap(ptr null, i64 %size, i32 $READ_WRITE, i32 $PRIVATE_ANONYMOUS, i32 -1, i64 0)
  br label %enlarged
remap:
  %moved = call ptr (ptr, i64, i64, i32, ...) @mremap(ptr %old, i64 %capacity, i64 %size, i32 $MREMAP_MAYMOVE)
  br label %enlarged
enlarged:
  %new = phi ptr [%mapped, %map], [%moved, %remap]
  %failed = icmp eq ptr %new, inttoptr (i64 -1 to ptr)
  br i1 %failed, label %refuse, label %record
record:
  store ptr %new, ptr %holder
  store i64 %size, ptr %capacity.at
  %advice = select i1 %huge, i32 $MADV_HUGEPAGE, i32 $MADV_NOHUGEPAGE
  call i32 @madvise(ptr %new, i64 %size, i32 %advice)
  br label %roomy
roomy:
  %memory = phi ptr [%old, %measure], [%new, %record]
  %longer = icmp ugt i64 %bytes, %held
  br i1 %longer, label %populate, label %guard
populate:
  ; One call is cheaper than a fault for each page. If it is refused, the faults do the work.
  %into.page = and i64 %held, 4095
  %from = sub i64 %held, %into.page
  %length = sub i64 %bytes, %from
  %pages = getelementptr i8, ptr %memory, i64 %from
  call i32 @madvise(ptr %pages, i64 %length, i32 $MADV_POPULATE_WRITE)
  br label %guard
guard:
  %safe = icmp eq i64 %at.risk, 0
  br i1 %safe, label %done, label %save
save:
  %spare = getelementptr i8, ptr %memory, i64 %bytes
  %changing = getelementptr i8, ptr %memory, i64 %kept
  call ptr @memcpy(ptr %spare, ptr %changing, i64 %at.risk)
  %saved.at = getelementptr %holder, ptr %holder, i64 0, i32 2
  %origin.at = getelementptr %holder, ptr %holder, i64 0, i32 3
  %copy.at = getelementptr %holder, ptr %holder, i64 0, i32 4
  store i64 %at.risk, ptr %saved.at
  store i64 %kept, ptr %origin.at
  store i64 %bytes, ptr %copy.at
  br label %done
done:
  ret ptr %memory
}
