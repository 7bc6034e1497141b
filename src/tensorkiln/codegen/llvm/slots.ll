
; The buffers that grow at run time, and give memory back when runs no longer need it. This file
; continues support.ll.
;
; A large buffer has a record of its use just past its capacity, which follows it when slots swap.

%usage = type {
  i64,  ; 0: the most bytes asked for since the last run that needed much of it
  i64,  ; 1: the bytes that may be resident
  i64,  ; 2: when that run ended
  i64   ; 3: for how many nanoseconds it is kept without such a run
}

declare i32 @madvise(ptr, i64, i32)

; Makes a slot hold more than this many bytes. Its contents are lost if it has to grow for that.
; Null if there is no memory.
define ptr @tk_reserve(ptr %context, i64 %slot, i64 %bytes) #0 {
entry:
  %slots = getelementptr i64, ptr %context, i64 $SLOTS
  %memory.at = getelementptr [2 x i64], ptr %slots, i64 %slot, i64 0
  %capacity.at = getelementptr [2 x i64], ptr %slots, i64 %slot, i64 1
  %old = load ptr, ptr %memory.at
  %capacity = load i64, ptr %capacity.at
  %fits = icmp ult i64 %bytes, %capacity
  br i1 %fits, label %keep, label %check
keep:
  %small = icmp ult i64 %capacity, $LARGE_BYTES
  br i1 %small, label %kept, label %note
note:
  %asked.at = getelementptr i8, ptr %old, i64 %capacity
  %asked = load i64, ptr %asked.at
  %most = call i64 @llvm.smax.i64(i64 %asked, i64 %bytes)
  store i64 %most, ptr %asked.at
  br label %kept
kept:
  ret ptr %old
check:
  %absurd = icmp ugt i64 %bytes, $MOST_BYTES
  br i1 %absurd, label %refuse, label %grow
refuse:
  ret ptr null
grow:
  call void @free(ptr %old)
  %last = or i64 %bytes, $ALIGNMENT_MASK
  %size = add i64 %last, 1
  %large = icmp uge i64 %size, $LARGE_BYTES
  %extra = select i1 %large, i64 $ALIGNMENT, i64 0
  %whole = add i64 %size, %extra
  %new = call ptr @aligned_alloc(i64 $ALIGNMENT, i64 %whole)
  %given = icmp ne ptr %new, null
  %held = select i1 %given, i64 %size, i64 0
  store ptr %new, ptr %memory.at
  store i64 %held, ptr %capacity.at
  %recorded = and i1 %given, %large
  br i1 %recorded, label %record, label %grown
record:
  %usage.at = getelementptr i8, ptr %new, i64 %size
  %usage = insertvalue %usage zeroinitializer, i64 %bytes, 0
  store %usage %usage, ptr %usage.at
  br label %grown
grown:
  ret ptr %new
}

; Ends a run. If that needed under half of what is resident, the rest goes back to the system: at
; once the first time, and then only after a while, so that sizes which alternate pay only once.
define void @tk_trim(ptr %context, i64 %slot) #0 {
entry:
  %slots = getelementptr i64, ptr %context, i64 $SLOTS
  %memory.at = getelementptr [2 x i64], ptr %slots, i64 %slot, i64 0
  %capacity.at = getelementptr [2 x i64], ptr %slots, i64 %slot, i64 1
  %capacity = load i64, ptr %capacity.at
  %small = icmp ult i64 %capacity, $LARGE_BYTES
  br i1 %small, label %done, label %look
look:
  %memory = load ptr, ptr %memory.at
  %usage = getelementptr i8, ptr %memory, i64 %capacity
  %resident.at = getelementptr %usage, ptr %usage, i64 0, i32 1
  %needed.at = getelementptr %usage, ptr %usage, i64 0, i32 2
  %patience.at = getelementptr %usage, ptr %usage, i64 0, i32 3
  %asked = load i64, ptr %usage
  %resident = load i64, ptr %resident.at
  %now = call i64 @now(i32 $COARSE_CLOCK)
  %half = lshr i64 %resident, 1
  %much = icmp sge i64 %asked, %half
  %most = call i64 @llvm.smax.i64(i64 %asked, i64 %resident)
  br i1 %much, label %restart, label %wait
wait:
  %needed = load i64, ptr %needed.at
  %patience = load i64, ptr %patience.at
  %idle = sub i64 %now, %needed
  %patient = icmp slt i64 %idle, %patience
  br i1 %patient, label %done, label %cut
cut:
  store i64 $KEEP_NANOSECONDS, ptr %patience.at
  %start = ptrtoint ptr %memory to i64
  %used.end = add i64 %start, %asked
  %last = or i64 %used.end, $PAGE_MASK
  %from = add i64 %last, 1
  %end = add i64 %start, %capacity
  %into.page = and i64 %end, $PAGE_MASK
  %to = sub i64 %end, %into.page
  %spare = sub i64 %to, %from
  %length = call i64 @llvm.smax.i64(i64 %spare, i64 0)
  %pages = inttoptr i64 %from to ptr
  call i32 @madvise(ptr %pages, i64 %length, i32 $MADV_DONTNEED)
  br label %restart
restart:
  %kept = phi i64 [%most, %look], [%asked, %cut]
  store i64 0, ptr %usage
  store i64 %kept, ptr %resident.at
  store i64 %now, ptr %needed.at
  br label %done
done:
  ret void
}
