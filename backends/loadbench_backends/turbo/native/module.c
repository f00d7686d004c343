/* Python's view. Each call handles many images with the GIL released once, since a thread that
 * asks for the GIL back can wait milliseconds behind the training loop. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include <jpeglib.h>

#include "crop.h"

#define QUOTED(text) #text
#define AS_TEXT(macro) QUOTED(macro)

typedef struct {
    const char *path;
    long long offset, size;
    char *data;
    int error;
} Read;

static int read_span(Read *read) {
    struct stat status;
    int file = open(read->path, O_RDONLY | O_CLOEXEC), error = 0;
    if (file < 0) return errno;
    if (read->size < 0) {
        if (fstat(file, &status)) error = errno;
        else read->size = status.st_size;
    }
    if (!error && !(read->data = malloc((size_t)read->size + 1))) error = ENOMEM;
    for (long long done = 0; !error && done < read->size;) {
        ssize_t got = pread(file, read->data + done, read->size - done, read->offset + done);
        if (got > 0) done += got;
        else if (got == 0) read->size = done;
        else if (errno != EINTR) error = errno;
    }
    close(file);
    return error;
}

static PyObject *read_spans(PyObject *module, PyObject *spans) {
    (void)module;
    if (!(spans = PySequence_Tuple(spans))) return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(spans);
    Read *reads = calloc(count + 1, sizeof(Read));
    PyObject *results = reads ? PyList_New(count) : PyErr_NoMemory();
    for (Py_ssize_t i = 0; results && i < count; i++)
        if (!PyArg_Parse(PyTuple_GET_ITEM(spans, i), "(yLL)", &reads[i].path, &reads[i].offset,
                         &reads[i].size))
            Py_CLEAR(results);
    if (results) {
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t i = 0; i < count; i++) reads[i].error = read_span(&reads[i]);
        Py_END_ALLOW_THREADS
    }
    for (Py_ssize_t i = 0; results && i < count; i++) {
        errno = reads[i].error;
        PyObject *data = errno ? PyErr_SetFromErrnoWithFilename(PyExc_OSError, reads[i].path)
                               : PyBytes_FromStringAndSize(reads[i].data, reads[i].size);
        if (data) PyList_SET_ITEM(results, i, data);
        else Py_CLEAR(results);
    }
    for (Py_ssize_t i = 0; reads && i < count; i++) free(reads[i].data);
    free(reads);
    Py_DECREF(spans);
    return results;
}

typedef struct {
    Py_buffer buffer;
    bool done;
} Item;

/* A flat buffer is an encoded image; one of shape (height, width, 3) holds pixels. */
static bool load_item(const Py_buffer *item, const Crop *crop, Output output, Scratch *scratch,
                      uint8_t *out) {
    if (item->ndim != 3)
        return load_jpeg(item->buf, item->len, choose_view, crop, output, scratch, out);
    if (item->itemsize != 1 || item->shape[2] != 3 || !item->len || item->len > INT_MAX)
        return false;
    Pixels pixels = {item->buf, 3 * (size_t)item->shape[1], 0, 0};
    View view = choose_view((int)item->shape[0], (int)item->shape[1], crop);
    return load_pixels(pixels, view, output, out);
}

static PyObject *load(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *images, *failed = NULL;
    Py_buffer draws, out;
    int size, short_side, may_scale, simd = 1;
    if (!PyArg_ParseTuple(args, "O!z*w*iip|p", &PyList_Type, &images, &draws, &out, &size,
                          &short_side, &may_scale, &simd))
        return NULL;
    Py_ssize_t count = PyList_GET_SIZE(images), held = 0, image_bytes = 3 * (Py_ssize_t)size * size;
    Item *items = calloc(count + 1, sizeof(Item));
    if (!items) PyErr_NoMemory();
    else if (size < 1 || size > 16384 || short_side < size || out.len != count * image_bytes ||
             (draws.buf && draws.len != count * DRAWS * (Py_ssize_t)sizeof(double)))
        PyErr_SetString(PyExc_ValueError, "the sizes of the arguments do not agree");
    while (!PyErr_Occurred() && held < count &&
           !PyObject_GetBuffer(PyList_GET_ITEM(images, held), &items[held].buffer, PyBUF_ND))
        held++;
    if (!PyErr_Occurred()) {
        Scratch scratch = {0};
        Output output = {size, may_scale && draws.buf, simd};
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t i = 0; i < count; i++) {
            Crop crop = {draws.buf ? (double *)draws.buf + i * DRAWS : NULL, size, short_side};
            uint8_t *image = (uint8_t *)out.buf + i * image_bytes;
            items[i].done = load_item(&items[i].buffer, &crop, output, &scratch, image);
        }
        free(scratch.data);
        Py_END_ALLOW_THREADS
        failed = PyList_New(count);
    }
    for (Py_ssize_t i = 0; i < held; i++) {
        if (failed) PyList_SET_ITEM(failed, i, PyBool_FromLong(!items[i].done));
        PyBuffer_Release(&items[i].buffer);
    }
    free(items);
    PyBuffer_Release(&draws);
    PyBuffer_Release(&out);
    return failed;
}

static PyMethodDef methods[] = {
    {"read_spans", read_spans, METH_O, NULL},
    {"load", load, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {.m_base = PyModuleDef_HEAD_INIT, .m_name = "_native",
                                 .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddStringConstant(module, "LIBJPEG", AS_TEXT(LIBJPEG_TURBO_VERSION)) ||
                   PyModule_AddStringConstant(module, "RESIZE",
                                              resize_has_simd() ? "AVX2" : "portable")))
        Py_CLEAR(module);
    return module;
}
