; Carries out one GEMM or ALU instruction on the simulator's buffers. core.py fills in the sizes.
; Every count is at least 1, and every index is inside its buffer.

%Lanes = type <$block x i32>
%Bytes = type <$block x i8>

define void @compute(ptr %uop, ptr %wgt, ptr %inp, ptr %acc,
    i64 %opcode, i64 %reset, i64 %uop_bgn, i64 %uop_end, i64 %iter_out, i64 %iter_in,
    i64 %dst_out, i64 %dst_in, i64 %src_out, i64 %src_in, i64 %wgt_out, i64 %wgt_in,
    i64 %alu_opcode, i64 %use_imm, i64 %imm) {
entry:
  br label %outer

outer:
  %o = phi i64 [0, %entry], [%o.next, %outer.end]
  %dst.o = mul i64 %o, %dst_out
  %src.o = mul i64 %o, %src_out
  %wgt.o = mul i64 %o, %wgt_out
  br label %inner

inner:
  %i = phi i64 [0, %outer], [%i.next, %inner.end]
  %dst.base = phi i64 [%dst.o, %outer], [%dst.next, %inner.end]
  %src.base = phi i64 [%src.o, %outer], [%src.next, %inner.end]
  %wgt.base = phi i64 [%wgt.o, %outer], [%wgt.next, %inner.end]
  br label %micro_op

micro_op:
  %u = phi i64 [%uop_bgn, %inner], [%u.next, %micro_op.end]
  %word.at = getelementptr i32, ptr %uop, i64 %u
  %word.narrow = load i32, ptr %word.at
  %word = zext i32 %word.narrow to i64
  %word.src = lshr i64 %word, $dst_bits
  %word.wgt = lshr i64 %word.src, $src_bits
  %dst.field = and i64 %word, $dst_mask
  %src.field = and i64 %word.src, $src_mask
  %wgt.field = and i64 %word.wgt, $wgt_mask
  %dst = add i64 %dst.base, %dst.field
  %src = add i64 %src.base, %src.field
  %weights = add i64 %wgt.base, %wgt.field
  br label %row

row:
  %r = phi i64 [0, %micro_op], [%r.next, %row.end]
  %dst.at = getelementptr [$batch x %Lanes], ptr %acc, i64 %dst, i64 %r
  %left = load %Lanes, ptr %dst.at, align 4
  %is_reset = icmp eq i64 %reset, 1
  br i1 %is_reset, label %row.end, label %work

work:
  %is_gemm = icmp eq i64 %opcode, $GEMM
  br i1 %is_gemm, label %gemm, label %alu

gemm:
  %k = phi i64 [0, %work], [%k.next, %gemm]
  %sums = phi %Lanes [%left, %work], [%sums.next, %gemm]
  %x.at = getelementptr [$batch x [$block x i8]], ptr %inp, i64 %src, i64 %r, i64 %k
  %x.narrow = load i8, ptr %x.at
  %x = sext i8 %x.narrow to i32
  %x.first = insertelement %Lanes poison, i32 %x, i64 0
  %x.lanes = shufflevector %Lanes %x.first, %Lanes poison, %Lanes zeroinitializer
  %w.at = getelementptr [$block x %Bytes], ptr %wgt, i64 %weights, i64 %k
  %w.narrow = load %Bytes, ptr %w.at, align 1
  %w = sext %Bytes %w.narrow to %Lanes
  %term = mul %Lanes %x.lanes, %w
  %sums.next = add %Lanes %sums, %term
  %k.next = add i64 %k, 1
  %k.more = icmp ult i64 %k.next, $block
  br i1 %k.more, label %gemm, label %row.end

alu:
  %imm.narrow = trunc i64 %imm to i32
  %imm.first = insertelement %Lanes poison, i32 %imm.narrow, i64 0
  %imm.lanes = shufflevector %Lanes %imm.first, %Lanes poison, %Lanes zeroinitializer
  %is_imm = icmp eq i64 %use_imm, 1
  br i1 %is_imm, label %operate, label %operand

operand:
  %src.at = getelementptr [$batch x %Lanes], ptr %acc, i64 %src, i64 %r
  %loaded = load %Lanes, ptr %src.at, align 4
  br label %operate

operate:
  %right = phi %Lanes [%imm.lanes, %alu], [%loaded, %operand]
  switch i64 %alu_opcode, label %shift [
    i64 $MIN, label %min
    i64 $MAX, label %max
    i64 $ADD, label %add
    i64 $MUL, label %mul
  ]

min:
  %least = call %Lanes @llvm.smin.v${block}i32(%Lanes %left, %Lanes %right)
  br label %row.end

max:
  %most = call %Lanes @llvm.smax.v${block}i32(%Lanes %left, %Lanes %right)
  br label %row.end

add:
  %sum = add %Lanes %left, %right
  br label %row.end

mul:
  %product = mul %Lanes %left, %right
  br label %row.end

; A negative amount shifts left. An amount of 32 or more shifts every bit out.
shift:
  %down.by = call %Lanes @llvm.umin.v${block}i32(%Lanes %right, %Lanes splat (i32 31))
  %down = ashr %Lanes %left, %down.by
  %up.by = sub %Lanes zeroinitializer, %right
  %up.any = shl %Lanes %left, %up.by
  %is_short = icmp ult %Lanes %up.by, splat (i32 32)
  %up = select <$block x i1> %is_short, %Lanes %up.any, %Lanes zeroinitializer
  %is_up = icmp slt %Lanes %right, zeroinitializer
  %shifted = select <$block x i1> %is_up, %Lanes %up, %Lanes %down
  br label %row.end

row.end:
  %result = phi %Lanes [zeroinitializer, %row], [%sums.next, %gemm], [%least, %min], [%most, %max],
      [%sum, %add], [%product, %mul], [%shifted, %shift]
  store %Lanes %result, ptr %dst.at, align 4
  %r.next = add i64 %r, 1
  %r.more = icmp ult i64 %r.next, $batch
  br i1 %r.more, label %row, label %micro_op.end

micro_op.end:
  %u.next = add i64 %u, 1
  %u.more = icmp ult i64 %u.next, %uop_end
  br i1 %u.more, label %micro_op, label %inner.end

inner.end:
  %dst.next = add i64 %dst.base, %dst_in
  %src.next = add i64 %src.base, %src_in
  %wgt.next = add i64 %wgt.base, %wgt_in
  %i.next = add i64 %i, 1
  %i.more = icmp ult i64 %i.next, %iter_in
  br i1 %i.more, label %inner, label %outer.end

outer.end:
  %o.next = add i64 %o, 1
  %o.more = icmp ult i64 %o.next, %iter_out
  br i1 %o.more, label %outer, label %done

done:
  ret void
}

declare %Lanes @llvm.smin.v${block}i32(%Lanes, %Lanes)
declare %Lanes @llvm.smax.v${block}i32(%Lanes, %Lanes)
declare %Lanes @llvm.umin.v${block}i32(%Lanes, %Lanes)
