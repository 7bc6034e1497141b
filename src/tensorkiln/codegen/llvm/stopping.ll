
; How a call is stopped before its end: see `Watch` in runtime/abi.py. This file continues support.ll.

%watch = type { i64, ptr, i64 }  ; thread, function, when it is next due

declare i64 @pthread_self()

; The context's watch if it is for this thread, and otherwise null.
define internal ptr @own_watch(ptr %context) #0 {
  %watch.at = getelementptr i64, ptr %context, i64 $WATCH
  %watch = load ptr, ptr %watch.at
  %none = icmp eq ptr %watch, null
  br i1 %none, label %unwatched, label %compare
unwatched:
  ret ptr null
compare:
  %thread = load atomic i64, ptr %watch monotonic, align 8
  %self = call i64 @pthread_self()
  %same = icmp eq i64 %thread, %self
  %own = select i1 %same, ptr %watch, ptr null
  ret ptr %own
}

; The interval starts at a call's first poll, so a short call never asks and seldom reads a clock.
define internal void @restart_watch(ptr %context) #0 {
  %watch = call ptr @own_watch(ptr %context)
  %none = icmp eq ptr %watch, null
  br i1 %none, label %done, label %clear
clear:
  %due.at = getelementptr %watch, ptr %watch, i64 0, i32 2
  store i64 0, ptr %due.at
  br label %done
done:
  ret void
}

; The status to end the call with if it has been stopped, and otherwise 0.
define i64 @tk_stopped(ptr %context) #0 {
  %check.at = getelementptr i64, ptr %context, i64 $FAILED_CHECK
  %check = load atomic i64, ptr %check.at monotonic, align 8
  %stopped = icmp eq i64 %check, $STOPPED
  %status = select i1 %stopped, i64 $STOPPED, i64 0
  ret i64 %status
}

; The same, after asking the watch if that is due. Any thread of the call may poll.
define i64 @tk_poll(ptr %context) noinline #0 {
entry:
  %known = call i64 @tk_stopped(ptr %context)
  %stopped = icmp ne i64 %known, 0
  %watch = call ptr @own_watch(ptr %context)
  %none = icmp eq ptr %watch, null
  %settled = or i1 %stopped, %none
  br i1 %settled, label %done, label %time
time:
  %due.at = getelementptr %watch, ptr %watch, i64 0, i32 2
  %due = load i64, ptr %due.at
  %now = call i64 @now(i32 $COARSE_CLOCK)
  %early = icmp slt i64 %now, %due
  br i1 %early, label %done, label %postpone
postpone:
  %next = add i64 %now, $WATCH_NANOSECONDS
  store i64 %next, ptr %due.at
  %first = icmp eq i64 %due, 0
  br i1 %first, label %done, label %ask
ask:
  ; The function may itself run a model, which must not call it again.
  %thread = atomicrmw xchg ptr %watch, i64 0 monotonic
  %function.at = getelementptr %watch, ptr %watch, i64 0, i32 1
  %function = load ptr, ptr %function.at
  %answer = call i64 %function()
  store atomic i64 %thread, ptr %watch monotonic, align 8
  %go.on = icmp eq i64 %answer, 0
  br i1 %go.on, label %done, label %stop
stop:
  %check.at = getelementptr i64, ptr %context, i64 $FAILED_CHECK
  store atomic i64 $STOPPED, ptr %check.at monotonic, align 8
  ret i64 $STOPPED
done:
  ret i64 %known
}
