
; The state that libraries keep for each place where the host program calls one. It hangs off the
; pool, so there is one for each loaded model. This file continues support.ll.

%site = type {
  i64,  ; 0: the process whose call is inside, or 0
  i64,  ; 1: whether it is prepared
  ptr,  ; 2: the library's state
  ptr   ; 3: the function that releases that, or null
}
%sites = type { i64, [0 x %site] }

declare ptr @calloc(i64, i64)
declare i32 @usleep(i32)

; The entry of one call site among so many. Null if there is no memory.
define ptr @tk_site(ptr %context, i64 %number, i64 %count) #0 {
entry:
  %pool.at = getelementptr i64, ptr %context, i64 $POOL
  %pool = load ptr, ptr %pool.at
  %table.at = getelementptr %pool, ptr %pool, i64 0, i32 4
  br label %look
look:
  %table = load atomic ptr, ptr %table.at acquire, align 8
  %missing = icmp eq ptr %table, null
  br i1 %missing, label %allocate, label %found
found:
  %site = getelementptr %sites, ptr %table, i64 0, i32 1, i64 %number
  ret ptr %site
allocate:
  %end = getelementptr %sites, ptr null, i64 0, i32 1, i64 %count
  %size = ptrtoint ptr %end to i64
  %new = call ptr @calloc(i64 1, i64 %size)
  %failed = icmp eq ptr %new, null
  br i1 %failed, label %refuse, label %publish
refuse:
  ret ptr null
publish:
  store i64 %count, ptr %new
  %swap = cmpxchg ptr %table.at, ptr null, ptr %new acq_rel acquire
  %first = extractvalue { ptr, i1 } %swap, 1
  br i1 %first, label %look, label %discard
discard:
  call void @free(ptr %new)
  br label %look
}

; Runs a region, preparing it first if need be. Calls take turns. Returns the library's status.
define i64 @tk_offload(ptr %context, ptr %site, ptr %prepare, ptr %run, ptr %release,
                       ptr %description, ptr %tensors) #0 {
entry:
  %pool.at = getelementptr i64, ptr %context, i64 $POOL
  %pool = load ptr, ptr %pool.at
  %threads.at = getelementptr %pool, ptr %pool, i64 0, i32 2
  %threads = load i64, ptr %threads.at
  %stateless = icmp eq ptr %prepare, null
  %ready.at = getelementptr %site, ptr %site, i64 0, i32 1
  %state.at = getelementptr %site, ptr %site, i64 0, i32 2
  %release.at = getelementptr %site, ptr %site, i64 0, i32 3
  %pid = call i64 @process()
  br label %lock
lock:
  %holder = atomicrmw xchg ptr %site, i64 %pid acquire
  %busy = icmp eq i64 %holder, %pid
  br i1 %busy, label %wait, label %held
wait:
  call i32 @usleep(i32 50)
  br label %lock
held:
  ; A hold by another process was copied by fork in mid-call, so its state cannot be trusted.
  %intact = icmp eq i64 %holder, 0
  %ready = load i64, ptr %ready.at
  %prepared = trunc i64 %ready to i1
  %usable = and i1 %intact, %prepared
  %skip = or i1 %usable, %stateless
  br i1 %skip, label %launch, label %set.up
set.up:
  store i64 0, ptr %ready.at
  store ptr null, ptr %state.at
  store ptr %release, ptr %release.at
  %refusal = call i64 %prepare(ptr %state.at, ptr %description, ptr %tensors, i64 %threads)
  %accepted = icmp eq i64 %refusal, 0
  br i1 %accepted, label %mark, label %undo
undo:
  call void @release_site(ptr %site)
  br label %unlock
mark:
  store i64 1, ptr %ready.at
  br label %launch
launch:
  %own = load ptr, ptr %state.at
  %state = select i1 %stateless, ptr %description, ptr %own
  %outcome = call i64 %run(ptr %state, ptr %tensors, i64 %threads)
  br label %unlock
unlock:
  %status = phi i64 [%refusal, %undo], [%outcome, %launch]
  store atomic i64 0, ptr %site release, align 8
  call i64 @tk_poll(ptr %context)
  ret i64 %status
}

define internal void @release_site(ptr %site) #0 {
  %state.at = getelementptr %site, ptr %site, i64 0, i32 2
  %release.at = getelementptr %site, ptr %site, i64 0, i32 3
  %state = load ptr, ptr %state.at
  %release = load ptr, ptr %release.at
  %has.state = icmp ne ptr %state, null
  %has.release = icmp ne ptr %release, null
  %needed = and i1 %has.state, %has.release
  store ptr null, ptr %state.at
  br i1 %needed, label %call, label %done
call:
  call void %release(ptr %state)
  br label %done
done:
  ret void
}

define internal void @release_sites(ptr %pool) #0 {
entry:
  %table.at = getelementptr %pool, ptr %pool, i64 0, i32 4
  %table = load ptr, ptr %table.at
  %none = icmp eq ptr %table, null
  br i1 %none, label %done, label %visit
visit:
  %number = phi i64 [0, %entry], [%following, %next]
  %site = getelementptr %sites, ptr %table, i64 0, i32 1, i64 %number
  %holder = load i64, ptr %site
  %intact = icmp eq i64 %holder, 0
  br i1 %intact, label %release, label %next
release:
  call void @release_site(ptr %site)
  br label %next
next:
  %following = add i64 %number, 1
  %count = load i64, ptr %table
  %more = icmp slt i64 %following, %count
  br i1 %more, label %visit, label %done
done:
  call void @free(ptr %table)
  ret void
}
