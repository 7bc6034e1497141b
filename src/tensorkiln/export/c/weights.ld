/* Code reaches its data by 32-bit offsets, so the weights, which may take gigabytes, come last.
 * The gap gives them a read-only segment of their own. */
SECTIONS {
    . = ALIGN(CONSTANT(MAXPAGESIZE)) + CONSTANT(MAXPAGESIZE);
    .tk_weights : { *(.tk_weights) }
} INSERT AFTER .bss;
