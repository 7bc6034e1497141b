; Chooses one of cuDNN's engines for a graph, and runs it. convolution.py describes the graph.

declare i32 @cudnnBackendCreateDescriptor(i32, ptr)
declare i32 @cudnnBackendDestroyDescriptor(ptr)
declare i32 @cudnnBackendSetAttribute(ptr, i32, i32, i64, ptr)
declare i32 @cudnnBackendGetAttribute(ptr, i32, i32, i64, ptr, ptr)
declare i32 @cudnnBackendFinalize(ptr)
declare i32 @cudnnBackendExecute(ptr, ptr, ptr)

; A new descriptor, or null. cuDNN refuses to fill in, finalise or use a null one.
define internal ptr @create(i32 %kind) noinline #0 {
  %descriptor.at = alloca ptr
  store ptr null, ptr %descriptor.at
  call i32 @cudnnBackendCreateDescriptor(i32 %kind, ptr %descriptor.at)
  %descriptor = load ptr, ptr %descriptor.at
  ret ptr %descriptor
}

define internal void @discard(ptr %descriptor) noinline #0 {
  %absent = icmp eq ptr %descriptor, null
  br i1 %absent, label %done, label %destroy
destroy:
  call i32 @cudnnBackendDestroyDescriptor(ptr %descriptor)
  br label %done
done:
  ret void
}

; Sets an attribute unless an earlier step has failed. Returns the first status that is not 0.
define internal i32 @set(i32 %earlier, ptr %descriptor, i32 %name, i32 %type, i64 %count,
                         ptr %values) noinline #0 {
  %sound = icmp eq i32 %earlier, 0
  br i1 %sound, label %go, label %skip
skip:
  ret i32 %earlier
go:
  %status = call i32 @cudnnBackendSetAttribute(ptr %descriptor, i32 %name, i32 %type, i64 %count,
                                               ptr %values)
  ret i32 %status
}

define internal i32 @set_pointer(i32 %earlier, ptr %descriptor, i32 %name, i32 %type,
                                 ptr %value) noinline #0 {
  %value.at = alloca ptr
  store ptr %value, ptr %value.at
  %status = call i32 @set(i32 %earlier, ptr %descriptor, i32 %name, i32 %type, i64 1, ptr %value.at)
  ret i32 %status
}

define internal i32 @finalise(i32 %earlier, ptr %descriptor) noinline #0 {
  %sound = icmp eq i32 %earlier, 0
  br i1 %sound, label %go, label %skip
skip:
  ret i32 %earlier
go:
  %status = call i32 @cudnnBackendFinalize(ptr %descriptor)
  ret i32 %status
}

; Reads up to so many values of an attribute, and returns how many. That is -1 after any failure.
define internal i64 @get(i32 %earlier, ptr %descriptor, i32 %name, i32 %type, i64 %most,
                         ptr %values) noinline #0 {
  %count.at = alloca i64
  store i64 0, ptr %count.at
  %sound = icmp eq i32 %earlier, 0
  br i1 %sound, label %go, label %fail
go:
  %status = call i32 @cudnnBackendGetAttribute(ptr %descriptor, i32 %name, i32 %type, i64 %most,
                                               ptr %count.at, ptr %values)
  %read = icmp eq i32 %status, 0
  br i1 %read, label %done, label %fail
done:
  %count = load i64, ptr %count.at
  %within = call i64 @llvm.smin.i64(i64 %count, i64 %most)
  ret i64 %within
fail:
  ret i64 -1
}

; A bit for each numerical note of a configuration's engine. All are set if they cannot be read.
define internal i64 @notes_of(ptr %configuration) noinline #0 {
entry:
  %notes = alloca [$NUMERICAL_NOTE_TYPE_COUNT x i32]
  %engine.at = alloca ptr
  %engine = call ptr @create(i32 $BACKEND_ENGINE_DESCRIPTOR)
  store ptr %engine, ptr %engine.at
  %engines = call i64 @get(i32 0, ptr %configuration, i32 $ATTR_ENGINECFG_ENGINE,
                           i32 $TYPE_BACKEND_DESCRIPTOR, i64 1, ptr %engine.at)
  %failed = icmp slt i64 %engines, 0
  %earlier = zext i1 %failed to i32
  %count = call i64 @get(i32 %earlier, ptr %engine, i32 $ATTR_ENGINE_NUMERICAL_NOTE,
                         i32 $TYPE_NUMERICAL_NOTE, i64 $NUMERICAL_NOTE_TYPE_COUNT, ptr %notes)
  call void @discard(ptr %engine)
  %unknown = ashr i64 %count, 63
  br label %test
test:
  %number = phi i64 [0, %entry], [%following, %add]
  %bits = phi i64 [%unknown, %entry], [%with, %add]
  %more = icmp slt i64 %number, %count
  br i1 %more, label %add, label %done
add:
  %note.at = getelementptr i32, ptr %notes, i64 %number
  %note = load i32, ptr %note.at
  %place = zext i32 %note to i64
  %bit = shl i64 1, %place
  %with = or i64 %bits, %bit
  %following = add i64 %number, 1
  br label %test
done:
  ret i64 %bits
}

; A plan for a configuration, or null if it is unwanted, unsupported or needs too much workspace.
define internal ptr @plan_for(ptr %handle, ptr %configuration, i64 %unwanted,
                              i64 %workspace) noinline #0 {
entry:
  %needed.at = alloca i64
  store i64 0, ptr %needed.at
  %notes = call i64 @notes_of(ptr %configuration)
  %faults = and i64 %notes, %unwanted
  %allowed = icmp eq i64 %faults, 0
  br i1 %allowed, label %try, label %refuse
try:
  %plan = call ptr @create(i32 $BACKEND_EXECUTION_PLAN_DESCRIPTOR)
  %configured = call i32 @set_pointer(i32 0, ptr %plan, i32 $ATTR_EXECUTION_PLAN_ENGINE_CONFIG,
                                      i32 $TYPE_BACKEND_DESCRIPTOR, ptr %configuration)
  %filled = call i32 @set_pointer(i32 %configured, ptr %plan, i32 $ATTR_EXECUTION_PLAN_HANDLE,
                                  i32 $TYPE_HANDLE, ptr %handle)
  %status = call i32 @finalise(i32 %filled, ptr %plan)
  %count = call i64 @get(i32 %status, ptr %plan, i32 $ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
                         i32 $TYPE_INT64, i64 1, ptr %needed.at)
  %known = icmp sge i64 %count, 0
  %needed = load i64, ptr %needed.at
  %fits = icmp sle i64 %needed, %workspace
  %usable = and i1 %known, %fits
  br i1 %usable, label %accept, label %drop
accept:
  ret ptr %plan
drop:
  call void @discard(ptr %plan)
  br label %refuse
refuse:
  ret ptr null
}

; Goes through one heuristic's configurations, best first, and keeps the first that gives a plan.
define internal void @search(i32 %mode, ptr %handle, ptr %graph, i64 %unwanted, i64 %workspace,
                             ptr %configuration.at, ptr %plan.at) noinline optnone #0 {
entry:
  %configurations = alloca [$MOST x ptr]
  %mode.at = alloca i32
  store i32 %mode, ptr %mode.at
  %heuristic = call ptr @create(i32 $BACKEND_ENGINEHEUR_DESCRIPTOR)
  %linked = call i32 @set_pointer(i32 0, ptr %heuristic, i32 $ATTR_ENGINEHEUR_OPERATION_GRAPH,
                                  i32 $TYPE_BACKEND_DESCRIPTOR, ptr %graph)
  %filled = call i32 @set(i32 %linked, ptr %heuristic, i32 $ATTR_ENGINEHEUR_MODE,
                          i32 $TYPE_HEUR_MODE, i64 1, ptr %mode.at)
  %status = call i32 @finalise(i32 %filled, ptr %heuristic)
  br label %make
make:
  %made = phi i64 [0, %entry], [%made.next, %make]
  %empty = call ptr @create(i32 $BACKEND_ENGINECFG_DESCRIPTOR)
  %empty.at = getelementptr ptr, ptr %configurations, i64 %made
  store ptr %empty, ptr %empty.at
  %made.next = add i64 %made, 1
  %short = icmp slt i64 %made.next, $MOST
  br i1 %short, label %make, label %ask
ask:
  %count = call i64 @get(i32 %status, ptr %heuristic, i32 $ATTR_ENGINEHEUR_RESULTS,
                         i32 $TYPE_BACKEND_DESCRIPTOR, i64 $MOST, ptr %configurations)
  br label %visit
visit:
  %number = phi i64 [0, %ask], [%following, %next]
  %at = getelementptr ptr, ptr %configurations, i64 %number
  %configuration = load ptr, ptr %at
  %chosen = load ptr, ptr %plan.at
  %open = icmp eq ptr %chosen, null
  %offered = icmp slt i64 %number, %count
  %wanted = and i1 %open, %offered
  br i1 %wanted, label %try, label %drop
try:
  %plan = call ptr @plan_for(ptr %handle, ptr %configuration, i64 %unwanted, i64 %workspace)
  %failed = icmp eq ptr %plan, null
  br i1 %failed, label %drop, label %keep
keep:
  store ptr %plan, ptr %plan.at
  store ptr %configuration, ptr %configuration.at
  br label %next
drop:
  call void @discard(ptr %configuration)
  br label %next
next:
  %following = add i64 %number, 1
  %more = icmp slt i64 %following, $MOST
  br i1 %more, label %visit, label %done
done:
  call void @discard(ptr %heuristic)
  ret void
}

; The fast heuristic may offer only engines with tensor cores. The fallback has general ones.
define internal i32 @choose_plan(ptr %handle, ptr %graph, i64 %unwanted, i64 %workspace,
                                 ptr %configuration.at, ptr %plan.at) noinline #0 {
entry:
  call void @search(i32 $HEUR_MODE_A, ptr %handle, ptr %graph, i64 %unwanted, i64 %workspace,
                    ptr %configuration.at, ptr %plan.at)
  %best = load ptr, ptr %plan.at
  %missing = icmp eq ptr %best, null
  br i1 %missing, label %fall.back, label %done
fall.back:
  call void @search(i32 $HEUR_MODE_FALLBACK, ptr %handle, ptr %graph, i64 %unwanted, i64 %workspace,
                    ptr %configuration.at, ptr %plan.at)
  br label %done
done:
  %plan = load ptr, ptr %plan.at
  %none = icmp eq ptr %plan, null
  %status = select i1 %none, i32 $NO_KERNEL, i32 0
  ret i32 %status
}

; A finalised pack of addresses cannot be changed, so each run makes one. It is in host memory.
define internal i32 @execute(ptr %handle, ptr %plan, i64 %count, ptr %numbers, ptr %addresses,
                             ptr %workspace) noinline #0 {
entry:
  %pack = call ptr @create(i32 $BACKEND_VARIANT_PACK_DESCRIPTOR)
  %addressed = call i32 @set(i32 0, ptr %pack, i32 $ATTR_VARIANT_PACK_DATA_POINTERS,
                             i32 $TYPE_VOID_PTR, i64 %count, ptr %addresses)
  %numbered = call i32 @set(i32 %addressed, ptr %pack, i32 $ATTR_VARIANT_PACK_UNIQUE_IDS,
                            i32 $TYPE_INT64, i64 %count, ptr %numbers)
  %filled = call i32 @set_pointer(i32 %numbered, ptr %pack, i32 $ATTR_VARIANT_PACK_WORKSPACE,
                                  i32 $TYPE_VOID_PTR, ptr %workspace)
  %refusal = call i32 @finalise(i32 %filled, ptr %pack)
  %ready = icmp eq i32 %refusal, 0
  br i1 %ready, label %launch, label %done
launch:
  %outcome = call i32 @cudnnBackendExecute(ptr %handle, ptr %plan, ptr %pack)
  br label %done
done:
  %status = phi i32 [%refusal, %entry], [%outcome, %launch]
  call void @discard(ptr %pack)
  ret i32 %status
}

declare i64 @llvm.smin.i64(i64, i64)
