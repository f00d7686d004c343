/* The memory of Python objects, through the stable ABI of Python 3.10, so that one build serves
 * every later version. Include this header first, in place of Python.h. */
#ifndef TURBO_BUFFER_H
#define TURBO_BUFFER_H

#include <pyconfig.h>
#ifndef Py_GIL_DISABLED /* Free-threaded Python has no such ABI. */
#define Py_LIMITED_API 0x030A0000
#endif
#include <Python.h>

#include <stdbool.h>

/* Start with one that is all zeros. */
typedef struct {
    PyObject *memoryview; /* While this lives, the memory can be neither freed nor moved. */
    void *data;
    Py_ssize_t length;
    bool has_shape; /* Whether it has the three dimensions below. */
    Py_ssize_t height, width, channels;
} Buffer;

/* These raise and return false unless the object's memory is in one piece, in C's order.
 * Call release_buffer afterwards in either case. */
bool hold_readable(PyObject *object, Buffer *buffer);
bool hold_writable(PyObject *object, Buffer *buffer);

void release_buffer(Buffer *buffer);

#endif
