; Serves a host program's requests through NVIDIA's driver API. runtime/abi.py defines the requests,
; and runtime/devices/cuda_abi.py the words of state. cuda_support.py fills in the names after a
; dollar sign.
;
; Handles and the device's addresses are i64. The first error of a call is kept in its ERROR word,
; and ends the call at the end of that request.

declare i32 @cuCtxPushCurrent_v2(i64)
declare i32 @cuCtxPopCurrent_v2(ptr)
declare i32 @cuCtxRecordEvent(i64, i64)
declare i32 @cuMemAlloc_v2(ptr, i64)
declare i32 @cuMemFree_v2(i64)
declare i32 @cuMemsetD8Async(i64, i8 zeroext, i64, i64)
declare i32 @cuMemcpyHtoDAsync_v2(i64, i64, i64, i64)
declare i32 @cuMemcpyDtoHAsync_v2(i64, i64, i64, i64)
declare i32 @cuMemcpyDtoDAsync_v2(i64, i64, i64, i64)
declare i32 @cuLaunchKernel(i64, i32, i32, i32, i32, i32, i32, i32, i64, ptr, ptr)
declare i32 @cuEventRecord(i64, i64)
declare i32 @cuEventQuery(i64)
declare i32 @cuEventElapsedTime_v2(ptr, i64, i64)
declare i32 @cuStreamWaitEvent(i64, i64, i32)
declare i32 @cuStreamSynchronize(i64)
declare i32 @cuStreamIsCapturing(i64, ptr)
declare i32 @cuStreamBeginCapture_v2(i64, i32)
declare i32 @cuStreamEndCapture(i64, ptr)
declare i32 @cuGraphInstantiateWithFlags(ptr, i64, i64)
declare i32 @cuGraphLaunch(i64, i64)
declare i32 @cuGraphDestroy(i64)

declare i32 @clock_gettime(i32, ptr)
declare i32 @sched_yield()
declare i32 @usleep(i32)
declare i64 @tk_run(ptr, ptr)
declare i64 @tk_poll(ptr)
declare i64 @tk_stopped(ptr)

; Words and errors.

define internal i64 @get(ptr %words, i64 %position) alwaysinline #0 {
  %at = getelementptr i64, ptr %words, i64 %position
  %word = load i64, ptr %at
  ret i64 %word
}

define internal ptr @follow(ptr %words, i64 %position) alwaysinline #0 {
  %word = call i64 @get(ptr %words, i64 %position)
  %pointer = inttoptr i64 %word to ptr
  ret ptr %pointer
}

define internal i1 @has(ptr %words, i64 %position) alwaysinline #0 {
  %word = call i64 @get(ptr %words, i64 %position)
  %set = icmp ne i64 %word, 0
  ret i1 %set
}

define internal void @set(ptr %words, i64 %position, i64 %word) alwaysinline #0 {
  %at = getelementptr i64, ptr %words, i64 %position
  store i64 %word, ptr %at
  ret void
}

define internal void @add(ptr %words, i64 %position, i64 %more) alwaysinline #0 {
  %word = call i64 @get(ptr %words, i64 %position)
  %sum = add i64 %word, %more
  call void @set(ptr %words, i64 %position, i64 %sum)
  ret void
}

; Keeps a driver's result if it is the call's first error. Says whether there has been none.
define internal i1 @ok(ptr %context, i32 %result) #0 {
  %old = call i64 @get(ptr %context, i64 $ERROR)
  %clean = icmp eq i64 %old, 0
  %new = sext i32 %result to i64
  %first = select i1 %clean, i64 %new, i64 %old
  call void @set(ptr %context, i64 $ERROR, i64 %first)
  %ok = icmp eq i64 %first, 0
  ret i1 %ok
}

; The status that ends the call: an error of the device, a stop, or else the given one.
define internal i64 @outcome(ptr %context, i64 %otherwise) #0 {
  %failed = call i1 @has(ptr %context, i64 $ERROR)
  %stop = call i64 @tk_stopped(ptr %context)
  %stopped = icmp ne i64 %stop, 0
  %unfailed = select i1 %stopped, i64 $STOPPED, i64 %otherwise
  %status = select i1 %failed, i64 $DEVICE_FAILED, i64 %unfailed
  ret i64 %status
}

define internal i64 @now() #0 {
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 1, ptr %time)
  %seconds = call i64 @get(ptr %time, i64 0)
  %nanos = call i64 @get(ptr %time, i64 1)
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %nanos
  ret i64 %now
}

; Waiting. Signal handlers cannot run while the driver blocks, so these poll. Each says whether the
; call may go on.

define internal i1 @await(ptr %context, i64 %event) #0 {
entry:
  %began = call i64 @now()
  br label %ask
ask:
  %result = call i32 @cuEventQuery(i64 %event)
  %busy = icmp eq i32 %result, $CUDA_ERROR_NOT_READY
  br i1 %busy, label %poll, label %done
poll:
  %stop = call i64 @tk_poll(ptr %context)
  %stopped = icmp ne i64 %stop, 0
  br i1 %stopped, label %give.up, label %pause
pause:
  %now = call i64 @now()
  %waited = sub i64 %now, %began
  %brief = icmp slt i64 %waited, $SPIN_NANOSECONDS
  br i1 %brief, label %spin, label %nap
spin:
  call i32 @sched_yield()
  br label %ask
nap:
  call i32 @usleep(i32 $NAP_MICROSECONDS)
  br label %ask
give.up:
  ret i1 false
done:
  %ok = call i1 @ok(ptr %context, i32 %result)
  ret i1 %ok
}

; Records the event that a word holds on the call's stream, and returns it.
define internal i64 @record(ptr %context, i64 %position) #0 {
  %event = call i64 @get(ptr %context, i64 %position)
  %stream = call i64 @get(ptr %context, i64 $STREAM)
  %result = call i32 @cuEventRecord(i64 %event, i64 %stream)
  call i1 @ok(ptr %context, i32 %result)
  ret i64 %event
}

; Waits for all that the call has queued so far.
define internal i1 @drain(ptr %context) #0 {
  %marker = call i64 @record(ptr %context, i64 $MARKER)
  %ok = call i1 @await(ptr %context, i64 %marker)
  ret i1 %ok
}

; Memory.

define internal void @reserve(ptr %context, i64 %number, i64 %bytes) #0 {
entry:
  %slots = getelementptr i64, ptr %context, i64 $SLOTS
  %slot = getelementptr [2 x i64], ptr %slots, i64 %number
  %new = alloca i64
  %old = call i64 @get(ptr %slot, i64 0)
  %grows = icmp ne i64 %old, 0
  br i1 %grows, label %wait, label %allocate
wait:
  %idle = call i1 @drain(ptr %context)
  br i1 %idle, label %free, label %done
free:
  store [2 x i64] zeroinitializer, ptr %slot
  %freed = call i32 @cuMemFree_v2(i64 %old)
  call i1 @ok(ptr %context, i32 %freed)
  ; Growing waits for the device, so a size that creeps up must not do it at every run.
  %quarter = lshr i64 %bytes, 2
  br label %allocate
allocate:
  %spare = phi i64 [0, %entry], [%quarter, %free], [0, %short]
  %wanted = add i64 %bytes, %spare
  %last = or i64 %wanted, $ALIGNMENT_MASK
  %capacity = add i64 %last, 1
  %result = call i32 @cuMemAlloc_v2(ptr %new, i64 %capacity)
  switch i32 %result, label %fail [i32 0, label %fill
                                   i32 $CUDA_ERROR_OUT_OF_MEMORY, label %short]
short:
  %greedy = icmp ne i64 %spare, 0
  br i1 %greedy, label %allocate, label %refuse
refuse:
  call void @set(ptr %context, i64 $DETAILS, i64 %capacity)
  call i1 @ok(ptr %context, i32 $NO_MEMORY)
  br label %done
fail:
  call i1 @ok(ptr %context, i32 %result)
  br label %done
fill:
  %address = load i64, ptr %new
  call void @set(ptr %slot, i64 0, i64 %address)
  call void @set(ptr %slot, i64 1, i64 %capacity)
  %stream = call i64 @get(ptr %context, i64 $STREAM)
  %filled = call i32 @cuMemsetD8Async(i64 %address, i8 zeroext $POISON, i64 %capacity, i64 %stream)
  call i1 @ok(ptr %context, i32 %filled)
  br label %done
done:
  ret void
}

; Copies bytes to the host. The stream must have been drained, as this wait cannot be stopped.
define internal i1 @fetch(ptr %context, i64 %to, i64 %from, i64 %bytes) #0 {
  %stream = call i64 @get(ptr %context, i64 $STREAM)
  %copied = call i32 @cuMemcpyDtoHAsync_v2(i64 %to, i64 %from, i64 %bytes, i64 %stream)
  call i1 @ok(ptr %context, i32 %copied)
  %waited = call i32 @cuStreamSynchronize(i64 %stream)
  %ok = call i1 @ok(ptr %context, i32 %waited)
  ret i1 %ok
}

; The number of the first check that has failed, or 0. The stream must have been drained.
define internal i64 @failed_check(ptr %context) #0 {
entry:
  %words = alloca { i64, [$DETAIL_WORDS x i64] }
  %may.fail = call i1 @has(ptr %context, i64 $MAY_FAIL)
  br i1 %may.fail, label %read, label %none
read:
  call void @set(ptr %context, i64 $MAY_FAIL, i64 0)
  %to = ptrtoint ptr %words to i64
  %from = call i64 @get(ptr %context, i64 $STATUS)
  %ok = call i1 @fetch(ptr %context, i64 %to, i64 %from, i64 $STATUS_BYTES)
  br i1 %ok, label %look, label %none
look:
  %check = load i64, ptr %words
  %passed = icmp eq i64 %check, 0
  br i1 %passed, label %none, label %report
report:
  %source = getelementptr i64, ptr %words, i64 1
  %details = load [$DETAIL_WORDS x i64], ptr %source
  %details.at = getelementptr i64, ptr %context, i64 $DETAILS
  store [$DETAIL_WORDS x i64] %details, ptr %details.at
  ret i64 %check
none:
  ret i64 0
}

define internal i64 @download(ptr %context, i64 %to, i64 %from, i64 %bytes) #0 {
entry:
  %idle = call i1 @drain(ptr %context)
  br i1 %idle, label %check, label %give.up
give.up:
  ret i64 0
check:
  %failed = call i64 @failed_check(ptr %context)
  %empty = icmp eq i64 %bytes, 0
  br i1 %empty, label %done, label %copy
copy:
  call i1 @fetch(ptr %context, i64 %to, i64 %from, i64 %bytes)
  br label %done
done:
  ret i64 %failed
}

; Serves a FEED, an UPLOAD or a COPY.
define internal void @send(ptr %context, i64 %kind, i64 %to, i64 %from, i64 %bytes) #0 {
entry:
  %stream = call i64 @get(ptr %context, i64 $STREAM)
  %empty = icmp eq i64 %bytes, 0
  br i1 %empty, label %done, label %choose
choose:
  %within = icmp eq i64 %kind, $COPY
  br i1 %within, label %copy, label %upload
copy:
  %copied = call i32 @cuMemcpyDtoDAsync_v2(i64 %to, i64 %from, i64 %bytes, i64 %stream)
  call i1 @ok(ptr %context, i32 %copied)
  br label %done
upload:
  %sent = call i32 @cuMemcpyHtoDAsync_v2(i64 %to, i64 %from, i64 %bytes, i64 %stream)
  call i1 @ok(ptr %context, i32 %sent)
  %lasts = icmp eq i64 %kind, $FEED
  br i1 %lasts, label %done, label %wait
wait:
  ; The driver does not promise to have read the source, which the host is about to reuse.
  call i1 @drain(ptr %context)
  br label %done
done:
  ret void
}

; Launches.

define internal void @before_launch(ptr %context) #0 {
entry:
  %timed = call i1 @has(ptr %context, i64 $CLOCK)
  br i1 %timed, label %start, label %done
start:
  call i64 @record(ptr %context, i64 $TIMER_START)
  br label %done
done:
  ret void
}

; Counts a launch, and then times it, or keeps the call from running too far ahead of the device.
define internal void @after_launch(ptr %context, i64 %call) #0 {
entry:
  %milliseconds.at = alloca float
  call void @add(ptr %context, i64 $DEVICE_LAUNCHES, i64 1)
  %capturing = call i1 @has(ptr %context, i64 $CAPTURING_FOR)
  br i1 %capturing, label %done, label %live
live:
  call i64 @tk_poll(ptr %context)
  %timed = call i1 @has(ptr %context, i64 $CLOCK)
  br i1 %timed, label %stop, label %count
stop:
  %end = call i64 @record(ptr %context, i64 $TIMER_END)
  %ended = call i1 @await(ptr %context, i64 %end)
  br i1 %ended, label %charge, label %done
charge:
  store float 0.0, ptr %milliseconds.at
  %start = call i64 @get(ptr %context, i64 $TIMER_START)
  %result = call i32 @cuEventElapsedTime_v2(ptr %milliseconds.at, i64 %start, i64 %end)
  call i1 @ok(ptr %context, i32 %result)
  %milliseconds = load float, ptr %milliseconds.at
  %wide = fpext float %milliseconds to double
  %scaled = fmul double %wide, 1.0e6
  %nanoseconds = fptosi double %scaled to i64
  %clock = call ptr @follow(ptr %context, i64 $CLOCK)
  %row = getelementptr [2 x i64], ptr %clock, i64 %call
  call void @add(ptr %row, i64 0, i64 %nanoseconds)
  call void @add(ptr %row, i64 1, i64 1)
  br label %done
count:
  call void @add(ptr %context, i64 $UNPACED, i64 1)
  %unpaced = call i64 @get(ptr %context, i64 $UNPACED)
  %phase = urem i64 %unpaced, $LAUNCHES_PER_PACE
  %due = icmp eq i64 %phase, 0
  br i1 %due, label %pace, label %done
pace:
  %first = icmp eq i64 %unpaced, $LAUNCHES_PER_PACE
  br i1 %first, label %mark, label %catch.up
catch.up:
  %pacer = call i64 @get(ptr %context, i64 $PACER)
  call i1 @await(ptr %context, i64 %pacer)
  br label %mark
mark:
  call i64 @record(ptr %context, i64 $PACER)
  br label %done
done:
  ret void
}

define internal void @launch(ptr %context, ptr %request) #0 {
entry:
  %call = call i64 @get(ptr %request, i64 1)
  %number = call i64 @get(ptr %request, i64 2)
  %programs = call ptr @follow(ptr %context, i64 $PROGRAMS)
  %program = call ptr @follow(ptr %programs, i64 %number)
  %entry.count = call i64 @get(ptr %program, i64 $ENTRY_COUNT)
  %pointer.count = call i64 @get(ptr %program, i64 $POINTER_COUNT)
  %word.count = call i64 @get(ptr %program, i64 $WORD_COUNT)
  %entries = getelementptr i64, ptr %program, i64 $ENTRIES
  %grids = getelementptr i64, ptr %request, i64 3
  %values = getelementptr i64, ptr %grids, i64 %entry.count
  %value.count = add i64 %pointer.count, %word.count
  %argument.count = add i64 %value.count, 1
  %arguments = alloca ptr, i64 %argument.count
  %status.at = getelementptr i64, ptr %context, i64 $STATUS
  store ptr %status.at, ptr %arguments
  br label %argument
argument:
  ; The driver takes each argument's address. A kernel never gets a null pointer.
  %position = phi i64 [0, %entry], [%following, %argument]
  %value.at = getelementptr i64, ptr %values, i64 %position
  %value = load i64, ptr %value.at
  %is.pointer = icmp slt i64 %position, %pointer.count
  %is.zero = icmp eq i64 %value, 0
  %is.null = and i1 %is.pointer, %is.zero
  %place = select i1 %is.null, ptr %status.at, ptr %value.at
  %following = add i64 %position, 1
  %argument.at = getelementptr ptr, ptr %arguments, i64 %following
  store ptr %place, ptr %argument.at
  %more = icmp slt i64 %following, %value.count
  br i1 %more, label %argument, label %begin
begin:
  call void @before_launch(ptr %context)
  br label %next
next:
  %index = phi i64 [0, %begin], [%later, %visit], [%later, %start]
  %any = phi i1 [false, %begin], [%any, %visit], [true, %start]
  %later = add i64 %index, 1
  %left = icmp slt i64 %index, %entry.count
  br i1 %left, label %visit, label %end
visit:
  %blocks = call i64 @get(ptr %grids, i64 %index)
  %some = icmp sgt i64 %blocks, 0
  br i1 %some, label %check, label %next
check:
  %fits = icmp sle i64 %blocks, 2147483647
  br i1 %fits, label %start, label %refuse
refuse:
  call void @set(ptr %context, i64 $DETAILS, i64 %call)
  call i1 @ok(ptr %context, i32 $TOO_MANY_BLOCKS)
  br label %done
start:
  %record = getelementptr [4 x i64], ptr %entries, i64 %index
  %function = call i64 @get(ptr %record, i64 0)
  %x.word = call i64 @get(ptr %record, i64 1)
  %y.word = call i64 @get(ptr %record, i64 2)
  %shared.word = call i64 @get(ptr %record, i64 3)
  %grid = trunc i64 %blocks to i32
  %x = trunc i64 %x.word to i32
  %y = trunc i64 %y.word to i32
  %shared = trunc i64 %shared.word to i32
  %stream = call i64 @get(ptr %context, i64 $STREAM)
  %result = call i32 @cuLaunchKernel(i64 %function, i32 %grid, i32 1, i32 1, i32 %x, i32 %y, i32 1,
                                     i32 %shared, i64 %stream, ptr %arguments, ptr null)
  %ok = call i1 @ok(ptr %context, i32 %result)
  br i1 %ok, label %next, label %done
end:
  br i1 %any, label %count, label %done
count:
  %can.fail = call i64 @get(ptr %program, i64 $CAN_FAIL)
  call void @add(ptr %context, i64 $MAY_FAIL, i64 %can.fail)
  call void @after_launch(ptr %context, i64 %call)
  br label %done
done:
  ret void
}

; A library reports a failure as a kernel on the host does. Its checks follow so many others.
define internal i64 @leave_library(ptr %context, i64 %call, i64 %failures) #0 {
entry:
  %check = call i64 @get(ptr %context, i64 $FAILED_CHECK)
  %failed = icmp sgt i64 %check, 0
  br i1 %failed, label %report, label %count
report:
  %status = add i64 %check, %failures
  ret i64 %status
count:
  call void @after_launch(ptr %context, i64 %call)
  ret i64 0
}

; Graphs.

; Says whether the call's graph holds its launches. If it has an empty one, they are captured.
define i64 @tk_device_replays(ptr %context) #0 {
entry:
  %graph = call ptr @follow(ptr %context, i64 $GRAPH)
  %none = icmp eq ptr %graph, null
  br i1 %none, label %walk, label %look
look:
  %executable = call i64 @get(ptr %graph, i64 $EXECUTABLE)
  switch i64 %executable, label %replay [i64 0, label %capture
                                         i64 $UNCAPTURABLE, label %walk]
capture:
  %own = call i64 @get(ptr %context, i64 $OWN_STREAM)
  %result = call i32 @cuStreamBeginCapture_v2(i64 %own, i32 $CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
  %begun = icmp eq i32 %result, 0
  br i1 %begun, label %divert, label %refused
refused:
  %error = sext i32 %result to i64
  call void @set(ptr %context, i64 $CAPTURE_ERROR, i64 %error)
  call void @set(ptr %graph, i64 $EXECUTABLE, i64 $UNCAPTURABLE)
  br label %walk
divert:
  %stream = call i64 @get(ptr %context, i64 $STREAM)
  %launches = call i64 @get(ptr %context, i64 $DEVICE_LAUNCHES)
  call void @set(ptr %context, i64 $CAPTURING_FOR, i64 %stream)
  call void @set(ptr %context, i64 $LAUNCHES_BEFORE, i64 %launches)
  call void @set(ptr %context, i64 $STREAM, i64 %own)
  br label %walk
walk:
  ret i64 0
replay:
  ret i64 1
}

; Ends a capture. If it is wanted and sound, it becomes the call's graph. Says whether it has.
define internal i1 @end_capture(ptr %context, i1 %wanted) #0 {
entry:
  %captured.at = alloca i64
  %executable.at = alloca i64
  store i64 0, ptr %captured.at
  %graph = call ptr @follow(ptr %context, i64 $GRAPH)
  %own = call i64 @get(ptr %context, i64 $OWN_STREAM)
  %stream = call i64 @get(ptr %context, i64 $CAPTURING_FOR)
  call void @set(ptr %context, i64 $STREAM, i64 %stream)
  call void @set(ptr %context, i64 $CAPTURING_FOR, i64 0)
  ; Nothing has run yet.
  %before = call i64 @get(ptr %context, i64 $LAUNCHES_BEFORE)
  %after = call i64 @get(ptr %context, i64 $DEVICE_LAUNCHES)
  %calls = sub i64 %after, %before
  %may.fail = call i64 @get(ptr %context, i64 $MAY_FAIL)
  call void @set(ptr %context, i64 $DEVICE_LAUNCHES, i64 %before)
  call void @set(ptr %context, i64 $MAY_FAIL, i64 0)
  call void @set(ptr %graph, i64 $CALLS, i64 %calls)
  call void @set(ptr %graph, i64 $HAS_CHECKS, i64 %may.fail)
  %ended = call i32 @cuStreamEndCapture(i64 %own, ptr %captured.at)
  %sound = call i1 @ok(ptr %context, i32 %ended)
  %captured = load i64, ptr %captured.at
  %usable = and i1 %sound, %wanted
  br i1 %usable, label %instantiate, label %tidy
instantiate:
  %result = call i32 @cuGraphInstantiateWithFlags(ptr %executable.at, i64 %captured, i64 0)
  %made = call i1 @ok(ptr %context, i32 %result)
  br i1 %made, label %keep, label %tidy
keep:
  %executable = load i64, ptr %executable.at
  call void @set(ptr %graph, i64 $EXECUTABLE, i64 %executable)
  br label %tidy
tidy:
  %kept = phi i1 [false, %entry], [false, %instantiate], [true, %keep]
  %exists = icmp ne i64 %captured, 0
  br i1 %exists, label %destroy, label %done
destroy:
  call i32 @cuGraphDestroy(i64 %captured)
  br label %done
done:
  ret i1 %kept
}

; Launches the call's graph, if it has one, once any capture of it has ended.
define internal void @submit(ptr %context) #0 {
entry:
  %graph = call ptr @follow(ptr %context, i64 $GRAPH)
  %none = icmp eq ptr %graph, null
  br i1 %none, label %done, label %look
look:
  %capturing = call i1 @has(ptr %context, i64 $CAPTURING_FOR)
  br i1 %capturing, label %end, label %choose
end:
  %kept = call i1 @end_capture(ptr %context, i1 true)
  br i1 %kept, label %choose, label %done
choose:
  %executable = call i64 @get(ptr %graph, i64 $EXECUTABLE)
  %walked = icmp eq i64 %executable, $UNCAPTURABLE
  br i1 %walked, label %done, label %launch
launch:
  %stream = call i64 @get(ptr %context, i64 $STREAM)
  %result = call i32 @cuGraphLaunch(i64 %executable, i64 %stream)
  call i1 @ok(ptr %context, i32 %result)
  %calls = call i64 @get(ptr %graph, i64 $CALLS)
  %checks = call i64 @get(ptr %graph, i64 $HAS_CHECKS)
  call void @add(ptr %context, i64 $DEVICE_LAUNCHES, i64 %calls)
  call void @add(ptr %context, i64 $MAY_FAIL, i64 %checks)
  br label %done
done:
  ret void
}

; The host program's side.

define void @tk_device(ptr %context, ptr %request) #0 {
entry:
  %kind = call i64 @get(ptr %request, i64 0)
  %a = call i64 @get(ptr %request, i64 1)
  %b = call i64 @get(ptr %request, i64 2)
  switch i64 %kind, label %transfer [i64 $LAUNCH, label %launch
                                     i64 $RESERVE, label %reserve
                                     i64 $ENTER_LIBRARY, label %enter
                                     i64 $LEAVE_LIBRARY, label %leave
                                     i64 $SUBMIT, label %submit]
launch:
  call void @launch(ptr %context, ptr %request)
  br label %served
reserve:
  call void @reserve(ptr %context, i64 %a, i64 %b)
  br label %served
enter:
  call void @before_launch(ptr %context)
  br label %served
leave:
  %refusal = call i64 @leave_library(ptr %context, i64 %a, i64 %b)
  br label %served
submit:
  call void @submit(ptr %context)
  br label %served
transfer:
  %bytes = call i64 @get(ptr %request, i64 3)
  %down = icmp eq i64 %kind, $DOWNLOAD
  br i1 %down, label %download, label %send
download:
  %check = call i64 @download(ptr %context, i64 %a, i64 %b, i64 %bytes)
  br label %served
send:
  call void @send(ptr %context, i64 %kind, i64 %a, i64 %b, i64 %bytes)
  br label %served
served:
  %failure = phi i64 [0, %launch], [0, %reserve], [0, %enter], [%refusal, %leave], [0, %submit],
                     [%check, %download], [0, %send]
  %status = call i64 @outcome(ptr %context, i64 %failure)
  call void @set(ptr %context, i64 $DEVICE_STATUS, i64 %status)
  %timed = call i1 @has(ptr %context, i64 $CLOCK)
  br i1 %timed, label %restart, label %done
restart:
  ; The next kernel on the host is not charged for the wait.
  %now = call i64 @now()
  call void @set(ptr %context, i64 $LAP_START, i64 %now)
  br label %done
done:
  ret void
}

; The caller's side.

define internal i64 @event_of_run(ptr %context, i64 %run) #0 {
  %events = call ptr @follow(ptr %context, i64 $RUN_EVENTS)
  %position = urem i64 %run, $RUNS_IN_FLIGHT
  %event = call i64 @get(ptr %events, i64 %position)
  ret i64 %event
}

; Counts the runs that have ended. It waits for the oldest if there are too many, and for all of
; them after one that was stopped or failed, as that may have left long work.
define internal i1 @retire(ptr %context) #0 {
entry:
  %started = call i64 @get(ptr %context, i64 $STARTED)
  %settled = call i1 @has(ptr %context, i64 $IS_SETTLED)
  %too.many = select i1 %settled, i64 $RUNS_IN_FLIGHT, i64 1
  br label %next
next:
  %finished = call i64 @get(ptr %context, i64 $FINISHED)
  %pending = sub i64 %started, %finished
  %none = icmp eq i64 %pending, 0
  br i1 %none, label %done, label %oldest
oldest:
  %event = call i64 @event_of_run(ptr %context, i64 %finished)
  %crowded = icmp sge i64 %pending, %too.many
  br i1 %crowded, label %wait, label %ask
wait:
  %waited = call i1 @await(ptr %context, i64 %event)
  br i1 %waited, label %count, label %give.up
ask:
  %result = call i32 @cuEventQuery(i64 %event)
  switch i32 %result, label %fail [i32 0, label %count
                                   i32 $CUDA_ERROR_NOT_READY, label %done]
count:
  call void @add(ptr %context, i64 $FINISHED, i64 1)
  br label %next
fail:
  call i1 @ok(ptr %context, i32 %result)
  br label %give.up
give.up:
  ret i1 false
done:
  ret i1 true
}

; Puts the call's stream behind the work that uses the same memory. Says whether it may go on.
define internal i1 @begin_run(ptr %context) #0 {
entry:
  %capture.at = alloca i32
  store i32 0, ptr %capture.at
  call void @set(ptr %context, i64 $UNPACED, i64 0)
  call void @set(ptr %context, i64 $MAY_FAIL, i64 0)
  %stream = call i64 @get(ptr %context, i64 $STREAM)
  %asked = call i32 @cuStreamIsCapturing(i64 %stream, ptr %capture.at)
  call i1 @ok(ptr %context, i32 %asked)
  %capture = load i32, ptr %capture.at
  %captures = icmp ne i32 %capture, 0
  %fault = select i1 %captures, i32 $CALLER_CAPTURES, i32 0
  %usable = call i1 @ok(ptr %context, i32 %fault)
  br i1 %usable, label %retire, label %give.up
retire:
  %retired = call i1 @retire(ptr %context)
  br i1 %retired, label %compare, label %give.up
compare:
  %started = call i64 @get(ptr %context, i64 $STARTED)
  %finished = call i64 @get(ptr %context, i64 $FINISHED)
  %last.stream = call i64 @get(ptr %context, i64 $LAST_STREAM)
  %pending = icmp ne i64 %started, %finished
  %other = icmp ne i64 %stream, %last.stream
  %ambiguous = icmp eq i64 %stream, $CU_STREAM_PER_THREAD
  %unordered = or i1 %other, %ambiguous
  %overlaps = and i1 %pending, %unordered
  br i1 %overlaps, label %follow, label %ordered
follow:
  %last = sub i64 %started, 1
  %event = call i64 @event_of_run(ptr %context, i64 %last)
  %followed = call i32 @cuStreamWaitEvent(i64 %stream, i64 %event, i32 0)
  call i1 @ok(ptr %context, i32 %followed)
  br label %ordered
ordered:
  %fences = call i1 @has(ptr %context, i64 $FENCES)
  br i1 %fences, label %fence, label %fenced
fence:
  %cuda = call i64 @get(ptr %context, i64 $CUDA_CONTEXT)
  %marker = call i64 @get(ptr %context, i64 $MARKER)
  %marked = call i32 @cuCtxRecordEvent(i64 %cuda, i64 %marker)
  call i1 @ok(ptr %context, i32 %marked)
  %behind = call i32 @cuStreamWaitEvent(i64 %stream, i64 %marker, i32 0)
  call i1 @ok(ptr %context, i32 %behind)
  br label %fenced
fenced:
  %settled = call i1 @has(ptr %context, i64 $IS_SETTLED)
  br i1 %settled, label %done, label %clear
clear:
  %status = call i64 @get(ptr %context, i64 $STATUS)
  %cleared = call i32 @cuMemsetD8Async(i64 %status, i8 zeroext 0, i64 $STATUS_BYTES, i64 %stream)
  call i1 @ok(ptr %context, i32 %cleared)
  br label %done
done:
  %ok = call i1 @ok(ptr %context, i32 0)
  ret i1 %ok
give.up:
  ret i1 false
}

; Runs the host program. If a capture fails, which another thread can cause, it runs again without.
define internal i64 @run_program(ptr %context, ptr %frame) #0 {
entry:
  %graph = call ptr @follow(ptr %context, i64 $GRAPH)
  %status = call i64 @tk_run(ptr %context, ptr %frame)
  %none = icmp eq ptr %graph, null
  br i1 %none, label %done, label %look
look:
  %capturing = call i1 @has(ptr %context, i64 $CAPTURING_FOR)
  br i1 %capturing, label %abandon, label %judge
abandon:
  call i1 @end_capture(ptr %context, i1 false)
  br label %judge
judge:
  %captured = call i1 @has(ptr %graph, i64 $EXECUTABLE)
  %error = call i64 @get(ptr %context, i64 $ERROR)
  %stopped = icmp eq i64 %status, $STOPPED
  %no.memory = icmp eq i64 %error, $NO_MEMORY
  %blameless = or i1 %stopped, %no.memory
  %final = or i1 %captured, %blameless
  br i1 %final, label %done, label %again
again:
  call void @set(ptr %graph, i64 $EXECUTABLE, i64 $UNCAPTURABLE)
  call void @set(ptr %context, i64 $CAPTURE_ERROR, i64 %error)
  call void @set(ptr %context, i64 $ERROR, i64 0)
  %second = call i64 @tk_run(ptr %context, ptr %frame)
  ret i64 %second
done:
  ret i64 %status
}

; Marks the end of the call's work, and waits for it if need be. A check that a kernel has failed
; comes before any failure that the host program met later.
define internal i64 @end_run(ptr %context, i64 %status) #0 {
entry:
  %stream = call i64 @get(ptr %context, i64 $STREAM)
  %run = call i64 @get(ptr %context, i64 $STARTED)
  %event = call i64 @event_of_run(ptr %context, i64 %run)
  %result = call i32 @cuEventRecord(i64 %event, i64 %stream)
  call i1 @ok(ptr %context, i32 %result)
  %started = add i64 %run, 1
  call void @set(ptr %context, i64 $STARTED, i64 %started)
  call void @set(ptr %context, i64 $LAST_STREAM, i64 %stream)
  %asked = call i1 @has(ptr %context, i64 $WAITS)
  %may.fail = call i1 @has(ptr %context, i64 $MAY_FAIL)
  %needed = or i1 %asked, %may.fail
  %alive = icmp sge i64 %status, 0
  %waits = and i1 %needed, %alive
  br i1 %waits, label %wait, label %done
wait:
  %ended = call i1 @await(ptr %context, i64 %event)
  br i1 %ended, label %check, label %done
check:
  call void @set(ptr %context, i64 $FINISHED, i64 %started)
  %check.number = call i64 @failed_check(ptr %context)
  %failed = icmp ne i64 %check.number, 0
  %earliest = select i1 %failed, i64 %check.number, i64 %status
  br label %done
done:
  %failure = phi i64 [%status, %entry], [%status, %wait], [%earliest, %check]
  %outcome = call i64 @outcome(ptr %context, i64 %failure)
  %succeeded = icmp eq i64 %outcome, 0
  %settled = zext i1 %succeeded to i64
  call void @set(ptr %context, i64 $IS_SETTLED, i64 %settled)
  ret i64 %outcome
}

define i64 @tk_device_run(ptr %context, ptr %frame) #0 {
entry:
  %popped = alloca i64
  call void @set(ptr %context, i64 $ERROR, i64 0)
  call void @set(ptr %context, i64 $FAILED_CHECK, i64 0)
  %cuda = call i64 @get(ptr %context, i64 $CUDA_CONTEXT)
  %result = call i32 @cuCtxPushCurrent_v2(i64 %cuda)
  %pushed = call i1 @ok(ptr %context, i32 %result)
  br i1 %pushed, label %begin, label %unusable
unusable:
  ret i64 $DEVICE_FAILED
begin:
  %begun = call i1 @begin_run(ptr %context)
  br i1 %begun, label %run, label %refused
refused:
  %refusal = call i64 @outcome(ptr %context, i64 0)
  br label %done
run:
  %ran = call i64 @run_program(ptr %context, ptr %frame)
  %ended = call i64 @end_run(ptr %context, i64 %ran)
  br label %done
done:
  %status = phi i64 [%refusal, %refused], [%ended, %run]
  call i32 @cuCtxPopCurrent_v2(ptr %popped)
  ret i64 %status
}
