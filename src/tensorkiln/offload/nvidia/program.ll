; What every region has beside the `build` and `compute` that program.py writes.

declare i32 @cuCtxGetCurrent(ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @${PREFIX}Create(ptr)
declare i32 @${PREFIX}Destroy(ptr)

; They are weak, so linking a model leaves one of each for all its regions. Zeros are an unlocked
; mutex. A handle must not be used by two threads at once, and cuDNN's also holds the stream.
@tk.$PREFIX.mutex = weak hidden global [8 x i64] zeroinitializer
@tk.$PREFIX.shares = weak hidden global ptr null

; A handle belongs to one CUDA context, and a model may run in several, so it has a list of these.
%share = type {
  ptr,  ; 0: the handle
  ptr,  ; 1: the context
  i64,  ; 2: how many regions use it
  ptr   ; 3: the next in the list
}

define internal i64 @prepare(ptr %state.at, ptr %description, ptr %tensors, i64 %threads) #0 {
  %state = call ptr @calloc(i64 $WORDS, i64 8)
  store ptr %state, ptr %state.at
  %failed = icmp eq ptr %state, null
  br i1 %failed, label %refuse, label %go
refuse:
  ret i64 $NO_MEMORY
go:
  %status = call i64 @locked(ptr @build, ptr %state, ptr %tensors)
  ret i64 %status
}

define internal i64 @run(ptr %state, ptr %tensors, i64 %threads) #0 {
  %status = call i64 @locked(ptr @compute, ptr %state, ptr %tensors)
  ret i64 %status
}

define internal i64 @locked(ptr %function, ptr %state, ptr %tensors) #0 {
  call i32 @pthread_mutex_lock(ptr @tk.$PREFIX.mutex)
  %status = call i32 %function(ptr %state, ptr %tensors)
  call i32 @pthread_mutex_unlock(ptr @tk.$PREFIX.mutex)
  %wide = sext i32 %status to i64
  ret i64 %wide
}

; The place in the list that points to this context's share, or to null if it has none.
define internal ptr @link_to(ptr %context) #0 {
entry:
  br label %look
look:
  %link = phi ptr [@tk.$PREFIX.shares, %entry], [%next.at, %compare]
  %share = load ptr, ptr %link
  %ended = icmp eq ptr %share, null
  br i1 %ended, label %done, label %compare
compare:
  %context.at = getelementptr %share, ptr %share, i64 0, i32 1
  %next.at = getelementptr %share, ptr %share, i64 0, i32 3
  %owner = load ptr, ptr %context.at
  %found = icmp eq ptr %owner, %context
  br i1 %found, label %done, label %look
done:
  ret ptr %link
}

; Gives a region the current context's share, which its first user creates. The lock is held.
define internal i32 @borrow(ptr %share.at) #0 {
entry:
  %current.at = alloca ptr
  store ptr null, ptr %current.at
  call i32 @cuCtxGetCurrent(ptr %current.at)
  %context = load ptr, ptr %current.at
  %link = call ptr @link_to(ptr %context)
  %known = load ptr, ptr %link
  %first = icmp eq ptr %known, null
  br i1 %first, label %allocate, label %use
allocate:
  %new = call ptr @calloc(i64 4, i64 8)
  %failed = icmp eq ptr %new, null
  br i1 %failed, label %refuse, label %create
create:
  %status = call i32 @${PREFIX}Create(ptr %new)
  %created = icmp eq i32 %status, 0
  br i1 %created, label %append, label %refuse
refuse:
  %refusal = phi i32 [$NO_MEMORY, %allocate], [%status, %create]
  call void @free(ptr %new)
  ret i32 %refusal
append:
  %context.at = getelementptr %share, ptr %new, i64 0, i32 1
  store ptr %context, ptr %context.at
  store ptr %new, ptr %link
  br label %use
use:
  %share = load ptr, ptr %link
  %users.at = getelementptr %share, ptr %share, i64 0, i32 2
  %users = load i64, ptr %users.at
  %more = add i64 %users, 1
  store i64 %more, ptr %users.at
  store ptr %share, ptr %share.at
  ret i32 0
}

define internal void @let_go(ptr %share) #0 {
entry:
  call i32 @pthread_mutex_lock(ptr @tk.$PREFIX.mutex)
  %users.at = getelementptr %share, ptr %share, i64 0, i32 2
  %users = load i64, ptr %users.at
  %fewer = sub i64 %users, 1
  store i64 %fewer, ptr %users.at
  %last = icmp eq i64 %fewer, 0
  br i1 %last, label %destroy, label %done
destroy:
  %context.at = getelementptr %share, ptr %share, i64 0, i32 1
  %next.at = getelementptr %share, ptr %share, i64 0, i32 3
  %context = load ptr, ptr %context.at
  %link = call ptr @link_to(ptr %context)
  %next = load ptr, ptr %next.at
  store ptr %next, ptr %link
  %handle = load ptr, ptr %share
  call i32 @${PREFIX}Destroy(ptr %handle)
  call void @free(ptr %share)
  br label %done
done:
  call i32 @pthread_mutex_unlock(ptr @tk.$PREFIX.mutex)
  ret void
}
