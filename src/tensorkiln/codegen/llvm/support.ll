; What every package needs beside its kernels: the thread pool, failures and the clock.
; It uses only libc and POSIX threads. Names after a dollar sign are filled in by support.py.
;
; A pool is a header and then one range per thread. Words that different threads write are 128
; bytes apart. A parallel loop gives each thread its own range of iterations, which keeps data in
; that thread's cache from one kernel to the next. A thread that finishes takes from the others, so
; a worker that is asleep or descheduled delays nobody, unless it is inside a task. A worker
; therefore works in turns, and offers its core to others between tasks, before it would be preempted.
;
; Beside a library that uses OpenMP, the pool starts no workers and borrows OpenMP's, because two
; sets of spinning threads would fight for the cores. Otherwise those calls are optimised away.

%range = type { i64, i64, i64, ptr, [12 x i64] }  ; next, stop, pthread, pool
%turn.state = type { i64, i64 }  ; when it ends, and until when the core counts as shared
%pool = type {
  i64,          ; 0: the process whose call holds the pool, or 0
  i64,          ; 1: the process that the workers belong to, or 0
  i64,          ; 2: threads wanted
  i64,          ; 3: threads running, the caller included
  [12 x i64],   ; 4: the first word is the table of sites.ll
  i64,          ; 5: generation: odd while a loop is open, negative to quit
  ptr,          ; 6: task
  ptr,          ; 7: closure
  i64,          ; 8: iterations taken at once
  i64,          ; 9: threads that share the loop
  [11 x i64],   ; 10: the first word is the caller's floating-point mode
  i64,          ; 11: workers inside the loop
  [15 x i64],
  i64,          ; 13: workers asleep
  [15 x i64],
  [16 x i64],   ; 15: mutex
  [16 x i64],   ; 16: condition variable
  [0 x %range]  ; 17
}

declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
declare ptr @memset(ptr, i32, i64)
declare i32 @getpid()
declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare void @GOMP_parallel(ptr, ptr, i32, i32)
declare i32 @omp_get_thread_num()
declare i64 @tk_main(ptr, ptr)
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)

define internal i64 @now(i32 %clock) #0 {
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 %clock, ptr %time)
  %seconds = load i64, ptr %time
  %nanos.at = getelementptr i64, ptr %time, i64 1
  %nanos = load i64, ptr %nanos.at
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %nanos
  ret i64 %now
}

; Counts a kernel that has just run, and charges it the time since the last one, if there is a
; clock. Returns the status to end the call with, or 0. Its checks follow so many other failures.
define i64 @tk_lap(ptr %context, i64 %call, i64 %failures) #0 {
  %launches.at = getelementptr i64, ptr %context, i64 $LAUNCHES
  %launches = load i64, ptr %launches.at
  %counted = add i64 %launches, 1
  store i64 %counted, ptr %launches.at
  call void @charge(ptr %context, i64 %call)
  %phase = urem i64 %counted, $LAUNCHES_PER_POLL
  %due = icmp eq i64 %phase, 0
  br i1 %due, label %poll, label %done
poll:
  call i64 @tk_poll(ptr %context)
  br label %done
done:
  %check.at = getelementptr i64, ptr %context, i64 $FAILED_CHECK
  %check = load i64, ptr %check.at
  %failed = icmp sgt i64 %check, 0
  %failure = add i64 %check, %failures
  %status = select i1 %failed, i64 %failure, i64 %check
  ret i64 %status
}

; A negative call only starts the clock.
define internal void @charge(ptr %context, i64 %call) #0 {
  %clock.at = getelementptr i64, ptr %context, i64 $CLOCK
  %clock = load ptr, ptr %clock.at
  %untimed = icmp eq ptr %clock, null
  br i1 %untimed, label %done, label %read
read:
  %start.at = getelementptr i64, ptr %context, i64 $LAP_START
  %start = load i64, ptr %start.at
  %now = call i64 @now(i32 $FINE_CLOCK)
  store i64 %now, ptr %start.at
  %starting = icmp slt i64 %call, 0
  br i1 %starting, label %done, label %add
add:
  %count.at = getelementptr [2 x i64], ptr %clock, i64 %call, i64 1
  %count = load i64, ptr %count.at
  %counted = add i64 %count, 1
  store i64 %counted, ptr %count.at
  %total.at = getelementptr [2 x i64], ptr %clock, i64 %call, i64 0
  %total = load i64, ptr %total.at
  %lap = sub i64 %now, %start
  %more = add i64 %total, %lap
  store i64 %more, ptr %total.at
  br label %done
done:
  ret void
}

; The first failure of a call is the one that is reported.
define void @tk_fail(ptr %context, i64 %check, i64 %a, i64 %b, i64 %c, i64 %d) cold #0 {
  %check.at = getelementptr i64, ptr %context, i64 $FAILED_CHECK
  %swap = cmpxchg ptr %check.at, i64 0, i64 %check monotonic monotonic
  %first = extractvalue { i64, i1 } %swap, 1
  br i1 %first, label %record, label %done
record:
  %with.a = insertvalue [4 x i64] poison, i64 %a, 0
  %with.b = insertvalue [4 x i64] %with.a, i64 %b, 1
  %with.c = insertvalue [4 x i64] %with.b, i64 %c, 2
  %details = insertvalue [4 x i64] %with.c, i64 %d, 3
  %details.at = getelementptr i64, ptr %context, i64 $DETAILS
  store [4 x i64] %details, ptr %details.at
  br label %done
done:
  ret void
}

define ptr @tk_pool_create(i64 %threads) #0 {
  %end = getelementptr %pool, ptr null, i64 0, i32 17, i64 %threads
  %size = ptrtoint ptr %end to i64
  %pool = call ptr @aligned_alloc(i64 128, i64 %size)
  %failed = icmp eq ptr %pool, null
  br i1 %failed, label %done, label %clear
clear:
  call ptr @memset(ptr %pool, i32 0, i64 %size)
  %wanted.at = getelementptr %pool, ptr %pool, i64 0, i32 2
  store i64 %threads, ptr %wanted.at
  br label %done
done:
  ret ptr %pool
}

define void @tk_pool_destroy(ptr %pool) #0 {
entry:
  call void @release_sites(ptr %pool)
  %home.at = getelementptr %pool, ptr %pool, i64 0, i32 1
  %home = load i64, ptr %home.at
  %pid = call i64 @process()
  %ours = icmp eq i64 %home, %pid
  br i1 %ours, label %quit, label %done
quit:
  call void @announce(ptr %pool, i64 -1)
  %running.at = getelementptr %pool, ptr %pool, i64 0, i32 3
  %running = load i64, ptr %running.at
  br label %next
next:
  %thread = phi i64 [1, %quit], [%following, %join]
  %more = icmp slt i64 %thread, %running
  br i1 %more, label %join, label %done
join:
  %handle.at = getelementptr %pool, ptr %pool, i64 0, i32 17, i64 %thread, i32 2
  %handle = load i64, ptr %handle.at
  call i32 @pthread_join(i64 %handle, ptr null)
  %following = add i64 %thread, 1
  br label %next
done:
  call void @free(ptr %pool)
  ret void
}

define void @tk_pool_start(ptr %pool) #0 {
  %pid = call i64 @process()
  %holder = atomicrmw xchg ptr %pool, i64 %pid acquire
  %busy = icmp eq i64 %holder, %pid
  br i1 %busy, label %done, label %start
start:
  call i64 @start_workers(ptr %pool)
  store atomic i64 0, ptr %pool release, align 8
  br label %done
done:
  ret void
}

; A hold by another process is one that was copied by fork, so it is free to take.
define i64 @tk_run(ptr %context, ptr %frame) #0 {
entry:
  %pool.at = getelementptr i64, ptr %context, i64 $POOL
  %threads.at = getelementptr i64, ptr %context, i64 $THREADS
  %check.at = getelementptr i64, ptr %context, i64 $FAILED_CHECK
  store i64 0, ptr %check.at
  %pool = load ptr, ptr %pool.at
  %pid = call i64 @process()
  %holder = atomicrmw xchg ptr %pool, i64 %pid acquire
  %busy = icmp eq i64 %holder, %pid
  %wanted.at = getelementptr %pool, ptr %pool, i64 0, i32 2
  %wanted = load i64, ptr %wanted.at
  %threads = select i1 %busy, i64 1, i64 %wanted
  store i64 %threads, ptr %threads.at
  call void @restart_watch(ptr %context)
  call void @charge(ptr %context, i64 -1)
  %status = call i64 @tk_main(ptr %context, ptr %frame)
  br i1 %busy, label %done, label %release
release:
  store atomic i64 0, ptr %pool release, align 8
  br label %done
done:
  ret i64 %status
}

; Calls task(closure, first, stop, thread) over range(count), and returns when all have finished.
define void @tk_parallel(ptr %context, ptr %task, ptr %closure, i64 %count) #0 {
entry:
  %any = icmp sgt i64 %count, 0
  br i1 %any, label %decide, label %done
decide:
  %threads.at = getelementptr i64, ptr %context, i64 $THREADS
  %allowed = load i64, ptr %threads.at
  %useful = call i64 @llvm.smin.i64(i64 %allowed, i64 %count)
  %alone = icmp eq i64 %useful, 1
  br i1 %alone, label %serial, label %prepare
serial:
  call void %task(ptr %closure, i64 0, i64 %count, i64 0)
  br label %done
prepare:
  %pool.at = getelementptr i64, ptr %context, i64 $POOL
  %pool = load ptr, ptr %pool.at
  %running = call i64 @start_workers(ptr %pool)
  %threads = call i64 @llvm.smin.i64(i64 %running, i64 %count)
  %pieces = mul i64 %threads, $PIECES_PER_THREAD
  %share = udiv i64 %count, %pieces
  %chunk = call i64 @llvm.smax.i64(i64 %share, i64 1)
  %task.at = getelementptr %pool, ptr %pool, i64 0, i32 6
  %closure.at = getelementptr %pool, ptr %pool, i64 0, i32 7
  %chunk.at = getelementptr %pool, ptr %pool, i64 0, i32 8
  %sharing.at = getelementptr %pool, ptr %pool, i64 0, i32 9
  br label %deal
deal:
  %thread = phi i64 [0, %prepare], [%following, %deal]
  %first = phi i64 [0, %prepare], [%stop, %deal]
  %following = add i64 %thread, 1
  %scaled = mul i64 %count, %following
  %stop = udiv i64 %scaled, %threads
  %next.at = getelementptr %pool, ptr %pool, i64 0, i32 17, i64 %thread, i32 0
  %stop.at = getelementptr %pool, ptr %pool, i64 0, i32 17, i64 %thread, i32 1
  store i64 %first, ptr %next.at
  store i64 %stop, ptr %stop.at
  %more = icmp slt i64 %following, %threads
  br i1 %more, label %deal, label %open
open:
  store ptr %task, ptr %task.at
  store ptr %closure, ptr %closure.at
  store i64 %chunk, ptr %chunk.at
  store i64 %threads, ptr %sharing.at
  %mode.at = getelementptr %pool, ptr %pool, i64 0, i32 10
  %mode = call i64 @float_mode()
  store i64 %mode, ptr %mode.at
  br i1 $OPENMP, label %borrow, label %own
borrow:
  ; Always the whole team: OpenMP ends the threads that a smaller one leaves out.
  %team = trunc i64 %running to i32
  call void @GOMP_parallel(ptr @borrowed_worker, ptr %context, i32 %team, i32 0)
  br label %done
own:
  %generation.at = getelementptr %pool, ptr %pool, i64 0, i32 5
  %generation = load atomic i64, ptr %generation.at monotonic, align 8
  %opened = add i64 %generation, 1
  call void @announce(ptr %pool, i64 %opened)
  call void @work(ptr %pool, i64 0, i64 0)
  ; A worker counts itself in and then looks again, so either it sees this or is waited for.
  %closed = add i64 %generation, 2
  store atomic i64 %closed, ptr %generation.at seq_cst, align 8
  call void @await_workers(ptr %context, ptr %pool)
  br label %done
done:
  ret void
}

; Only the caller can ask the watch, so it polls on behalf of those that are still at work.
define internal void @await_workers(ptr %context, ptr %pool) #0 {
entry:
  %inside.at = getelementptr %pool, ptr %pool, i64 0, i32 11
  br label %poll
poll:
  call i64 @tk_poll(ptr %context)
  br label %wait
wait:
  %spins = phi i64 [0, %poll], [%spun, %rest]
  %inside = load atomic i64, ptr %inside.at seq_cst, align 8
  %finished = icmp eq i64 %inside, 0
  br i1 %finished, label %done, label %rest
rest:
  %spun = add i64 %spins, 1
  %due = call i1 @relax(i64 %spun)
  br i1 %due, label %yield, label %wait
yield:
  call i32 @sched_yield()
  br label %poll
done:
  ret void
}

define internal void @borrowed_worker(ptr %context) #0 {
  %pool.at = getelementptr i64, ptr %context, i64 $POOL
  %pool = load ptr, ptr %pool.at
  %number = call i32 @omp_get_thread_num()
  %thread = zext i32 %number to i64
  %is.caller = icmp eq i64 %thread, 0
  br i1 %is.caller, label %lead, label %follow
lead:
  call void @work(ptr %pool, i64 0, i64 0)
  call void @await_workers(ptr %context, ptr %pool)
  ret void
follow:
  %inside.at = getelementptr %pool, ptr %pool, i64 0, i32 11
  atomicrmw add ptr %inside.at, i64 1 seq_cst
  call void @work_as_caller(ptr %pool, i64 %thread, i64 0)
  atomicrmw sub ptr %inside.at, i64 1 release
  ret void
}

; Rounding and denormals follow the caller's mode, so no result depends on the thread that it got.
define internal void @work_as_caller(ptr %pool, i64 %thread, i64 %until) #0 {
  %mode.at = getelementptr %pool, ptr %pool, i64 0, i32 10
  %mode = load i64, ptr %mode.at
  %own = call i64 @float_mode()
  %same = icmp eq i64 %mode, %own
  br i1 %same, label %plain, label %switched
plain:
  call void @work(ptr %pool, i64 %thread, i64 %until)
  ret void
switched:
  call void @set_float_mode(i64 %mode)
  call void @work(ptr %pool, i64 %thread, i64 %until)
  call void @set_float_mode(i64 %own)
  ret void
}

define internal i64 @process() #0 {
  %pid = call i32 @getpid()
  %wide = sext i32 %pid to i64
  ret i64 %wide
}

; One step of a spin loop. Now and then it says that a slower check is due.
define internal i1 @relax(i64 %spins) #0 {
  call void @pause()
  %phase = and i64 %spins, 255
  %due = icmp eq i64 %phase, 0
  ret i1 %due
}

define internal void @announce(ptr %pool, i64 %generation) #0 {
  %generation.at = getelementptr %pool, ptr %pool, i64 0, i32 5
  store atomic i64 %generation, ptr %generation.at seq_cst, align 8
  %asleep.at = getelementptr %pool, ptr %pool, i64 0, i32 13
  %asleep = load atomic i64, ptr %asleep.at seq_cst, align 8
  %none = icmp eq i64 %asleep, 0
  br i1 %none, label %done, label %wake
wake:
  %mutex = getelementptr %pool, ptr %pool, i64 0, i32 15
  %condition = getelementptr %pool, ptr %pool, i64 0, i32 16
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr %condition)
  br label %done
done:
  ret void
}

; Starts the workers at the first loop in each process. Returns how many threads there are.
define internal i64 @start_workers(ptr %pool) #0 {
entry:
  %wanted.at = getelementptr %pool, ptr %pool, i64 0, i32 2
  %wanted = load i64, ptr %wanted.at
  br i1 $OPENMP, label %borrow, label %own
borrow:
  ; A fork may have copied the count of workers that were inside a loop.
  %borrowed.at = getelementptr %pool, ptr %pool, i64 0, i32 11
  store i64 0, ptr %borrowed.at
  ret i64 %wanted
own:
  %home.at = getelementptr %pool, ptr %pool, i64 0, i32 1
  %running.at = getelementptr %pool, ptr %pool, i64 0, i32 3
  %pid = load atomic i64, ptr %pool monotonic, align 8
  %home = load i64, ptr %home.at
  %started = icmp eq i64 %home, %pid
  br i1 %started, label %done, label %reset
reset:
  %generation.at = getelementptr %pool, ptr %pool, i64 0, i32 5
  %inside.at = getelementptr %pool, ptr %pool, i64 0, i32 11
  %asleep.at = getelementptr %pool, ptr %pool, i64 0, i32 13
  %mutex = getelementptr %pool, ptr %pool, i64 0, i32 15
  %condition = getelementptr %pool, ptr %pool, i64 0, i32 16
  store i64 %pid, ptr %home.at
  store i64 0, ptr %generation.at
  store i64 0, ptr %inside.at
  store i64 0, ptr %asleep.at
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  br label %next
next:
  %thread = phi i64 [1, %reset], [%following, %spawn]
  store i64 %thread, ptr %running.at
  %more = icmp slt i64 %thread, %wanted
  br i1 %more, label %spawn, label %done
spawn:
  %range = getelementptr %pool, ptr %pool, i64 0, i32 17, i64 %thread
  %handle.at = getelementptr %range, ptr %range, i64 0, i32 2
  %pool.at = getelementptr %range, ptr %range, i64 0, i32 3
  store ptr %pool, ptr %pool.at
  %error = call i32 @pthread_create(ptr %handle.at, ptr null, ptr @worker, ptr %range)
  %following = add i64 %thread, 1
  %spawned = icmp eq i32 %error, 0
  br i1 %spawned, label %next, label %done
done:
  %running = load i64, ptr %running.at
  ret i64 %running
}

; Empties this thread's range, and then each of the others. It stops at the time `until`, unless
; that is 0.
define internal void @work(ptr %pool, i64 %thread, i64 %until) #0 {
entry:
  %task.at = getelementptr %pool, ptr %pool, i64 0, i32 6
  %closure.at = getelementptr %pool, ptr %pool, i64 0, i32 7
  %chunk.at = getelementptr %pool, ptr %pool, i64 0, i32 8
  %sharing.at = getelementptr %pool, ptr %pool, i64 0, i32 9
  %task = load ptr, ptr %task.at
  %closure = load ptr, ptr %closure.at
  %chunk = load i64, ptr %chunk.at
  %sharing = load i64, ptr %sharing.at
  %needed = icmp slt i64 %thread, %sharing
  br i1 %needed, label %visit, label %done
visit:
  %owner = phi i64 [%thread, %entry], [%wrapped, %move]
  %next.at = getelementptr %pool, ptr %pool, i64 0, i32 17, i64 %owner, i32 0
  %end.at = getelementptr %pool, ptr %pool, i64 0, i32 17, i64 %owner, i32 1
  %end = load i64, ptr %end.at
  ; Every thread looks at every range. Reads of an empty one share its line, where claims would queue.
  %seen = load atomic i64, ptr %next.at monotonic, align 8
  %any = icmp slt i64 %seen, %end
  br i1 %any, label %claim, label %move
claim:
  %first = atomicrmw add ptr %next.at, i64 %chunk monotonic
  %left = icmp slt i64 %first, %end
  br i1 %left, label %run, label %move
run:
  %past = add i64 %first, %chunk
  %stop = call i64 @llvm.smin.i64(i64 %past, i64 %end)
  call void %task(ptr %closure, i64 %first, i64 %stop, i64 %thread)
  %untimed = icmp eq i64 %until, 0
  br i1 %untimed, label %claim, label %clock
clock:
  %now = call i64 @now(i32 $FINE_CLOCK)
  %early = icmp slt i64 %now, %until
  br i1 %early, label %claim, label %done
move:
  %neighbour = add i64 %owner, 1
  %beyond = icmp eq i64 %neighbour, %sharing
  %wrapped = select i1 %beyond, i64 0, i64 %neighbour
  %round = icmp eq i64 %wrapped, %thread
  br i1 %round, label %done, label %visit
done:
  ret void
}

define internal ptr @worker(ptr %range) #0 {
entry:
  %pool.at = getelementptr %range, ptr %range, i64 0, i32 3
  %pool = load ptr, ptr %pool.at
  %ranges = getelementptr %pool, ptr %pool, i64 0, i32 17
  %from = ptrtoint ptr %ranges to i64
  %to = ptrtoint ptr %range to i64
  %distance = sub i64 %to, %from
  %thread = lshr i64 %distance, 7
  %generation.at = getelementptr %pool, ptr %pool, i64 0, i32 5
  %inside.at = getelementptr %pool, ptr %pool, i64 0, i32 11
  %turn = alloca %turn.state
  %shared.at = getelementptr %turn.state, ptr %turn, i64 0, i32 1
  store %turn.state zeroinitializer, ptr %turn
  br label %idle
idle:
  %seen = phi i64 [0, %entry], [%generation, %look], [%generation, %leave], [0, %turn.over]
  %generation = call i64 @await_change(ptr %pool, i64 %seen, ptr %turn)
  %quit = icmp slt i64 %generation, 0
  br i1 %quit, label %done, label %look
look:
  %open = trunc i64 %generation to i1
  br i1 %open, label %enter, label %idle
enter:
  atomicrmw add ptr %inside.at, i64 1 seq_cst
  %current = load atomic i64, ptr %generation.at seq_cst, align 8
  %still.open = icmp eq i64 %current, %generation
  br i1 %still.open, label %help, label %leave
help:
  ; Reading the clock after every task would slow short kernels, so only a shared core pays for it.
  %ends = load i64, ptr %turn
  %shared.until = load i64, ptr %shared.at
  %shared = icmp slt i64 %ends, %shared.until
  %until = select i1 %shared, i64 %ends, i64 0
  call void @work_as_caller(ptr %pool, i64 %thread, i64 %until)
  br label %leave
leave:
  atomicrmw sub ptr %inside.at, i64 1 release
  %now = call i64 @now(i32 $FINE_CLOCK)
  %end = load i64, ptr %turn
  %early = icmp slt i64 %now, %end
  br i1 %early, label %idle, label %turn.over
turn.over:
  call void @give_way(ptr %turn, i64 %now)
  br label %idle
done:
  ret ptr null
}

; Starts a new turn, after any other thread that wants this core has had its own.
define internal void @give_way(ptr %turn, i64 %before) #0 {
  call i32 @sched_yield()
  %now = call i64 @now(i32 $FINE_CLOCK)
  %ends = add i64 %now, $TURN_NANOSECONDS
  store i64 %ends, ptr %turn
  %away = sub i64 %now, %before
  %taken = icmp sgt i64 %away, $BRIEF_NANOSECONDS
  br i1 %taken, label %share, label %done
share:
  %shared.at = getelementptr %turn.state, ptr %turn, i64 0, i32 1
  %shared.until = add i64 %now, $SHARED_NANOSECONDS
  store i64 %shared.until, ptr %shared.at
  br label %done
done:
  ret void
}

; Spins for a short while, and then sleeps, until the generation is not the one seen.
define internal i64 @await_change(ptr %pool, i64 %seen, ptr %turn) #0 {
entry:
  %generation.at = getelementptr %pool, ptr %pool, i64 0, i32 5
  %began = call i64 @now(i32 $FINE_CLOCK)
  br label %spin
spin:
  %spins = phi i64 [0, %entry], [%spun, %rest], [%spun, %clock], [%spun, %yield]
  %generation = load atomic i64, ptr %generation.at acquire, align 8
  %same = icmp eq i64 %generation, %seen
  br i1 %same, label %rest, label %changed
changed:
  ret i64 %generation
rest:
  %spun = add i64 %spins, 1
  %due = call i1 @relax(i64 %spun)
  br i1 %due, label %clock, label %spin
clock:
  %now = call i64 @now(i32 $FINE_CLOCK)
  %waited = sub i64 %now, %began
  %brief = icmp slt i64 %waited, $BRIEF_NANOSECONDS
  br i1 %brief, label %spin, label %yield
yield:
  call void @give_way(ptr %turn, i64 %now)
  %patient = icmp slt i64 %waited, $SPIN_NANOSECONDS
  br i1 %patient, label %spin, label %lie.down
lie.down:
  %asleep.at = getelementptr %pool, ptr %pool, i64 0, i32 13
  %mutex = getelementptr %pool, ptr %pool, i64 0, i32 15
  %condition = getelementptr %pool, ptr %pool, i64 0, i32 16
  call i32 @pthread_mutex_lock(ptr %mutex)
  atomicrmw add ptr %asleep.at, i64 1 seq_cst
  br label %test
test:
  %latest = load atomic i64, ptr %generation.at seq_cst, align 8
  %unchanged = icmp eq i64 %latest, %seen
  br i1 %unchanged, label %sleep, label %get.up
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %test
get.up:
  atomicrmw sub ptr %asleep.at, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %mutex)
  ret i64 %latest
}
