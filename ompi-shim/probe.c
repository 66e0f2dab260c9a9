/* Compiled to assembly by build.rs, which reads the rows from it. It is never linked. */
#include "layout.h"

#define PRINT(name, value) __asm__ volatile(".ascii \"@@" #name " %0\"" : : "n"((long)(value)));

void probe(void)
{
    LAYOUT_ROWS(PRINT)
}
