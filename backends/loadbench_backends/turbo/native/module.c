/* Python's view. Each call handles many images with the GIL released once, since a thread that
 * asks for the GIL back can wait milliseconds behind the training loop. */
#include "buffer.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <jpeglib.h>

#include "crop.h"

#define QUOTED(text) #text
#define AS_TEXT(macro) QUOTED(macro)

/* The largest side of an output image, far below where its offsets would overflow an int. */
enum { MAX_SIZE = 16384 };

typedef struct {
    const char *path;
    long long offset;
    long long size; /* Negative for the whole file. After reading, the bytes that were there. */
    char *data;
    int error;
} Read;

/* Returns -1 and sets errno on failure. A call to fstat would tie the wheel to glibc 2.33. */
static long long file_size(int file) {
    long long size = lseek(file, 0, SEEK_END);
    if (size >= 0 && size < LLONG_MAX) return size;
    /* Seeking in a folder fails or finds no end, and only reading names that cause. */
    char byte;
    if (pread(file, &byte, 1, 0) >= 0) errno = ESPIPE;
    return -1;
}

/* This and read_span return 0 or an errno, and run without the GIL. */
static int read_from(int file, Read *read) {
    if (read->size < 0) read->size = file_size(file);
    if (read->size < 0) return errno;
    read->data = malloc((size_t)read->size + 1); /* Asked for no bytes, malloc may give NULL. */
    if (!read->data) return ENOMEM;
    long long done = 0;
    while (done < read->size) {
        ssize_t got = pread(file, read->data + done, read->size - done, read->offset + done);
        if (got > 0) done += got;
        else if (got == 0) read->size = done;
        else if (errno != EINTR) return errno;
    }
    return 0;
}

static int read_span(Read *read) {
    int file = open(read->path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return errno;
    int error = read_from(file, read);
    close(file);
    return error;
}

static bool parse_spans(PyObject *spans, Read *reads) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(spans); i++) {
        PyObject *span = PyTuple_GetItem(spans, i);
        if (!PyArg_Parse(span, "(yLL)", &reads[i].path, &reads[i].offset, &reads[i].size))
            return false;
    }
    return true;
}

static PyObject *content_of(const Read *read) {
    if (read->error) {
        errno = read->error;
        return PyErr_SetFromErrnoWithFilename(PyExc_OSError, read->path);
    }
    return PyBytes_FromStringAndSize(read->data, read->size);
}

static PyObject *read_all(Read *reads, Py_ssize_t count) {
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t i = 0; i < count; i++) reads[i].error = read_span(&reads[i]);
    Py_END_ALLOW_THREADS

    PyObject *contents = PyList_New(count);
    if (!contents) return NULL;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *content = content_of(&reads[i]);
        if (!content) {
            Py_DECREF(contents);
            return NULL;
        }
        PyList_SetItem(contents, i, content);
    }
    return contents;
}

static PyObject *read_spans(PyObject *module, PyObject *sequence) {
    (void)module;
    /* A tuple of our own keeps the paths alive while the GIL is released. */
    PyObject *spans = PySequence_Tuple(sequence);
    if (!spans) return NULL;
    Py_ssize_t count = PyTuple_Size(spans);
    Read *reads = calloc(count + 1, sizeof(Read));
    if (!reads) {
        Py_DECREF(spans);
        return PyErr_NoMemory();
    }
    PyObject *contents = NULL;
    if (parse_spans(spans, reads)) contents = read_all(reads, count);
    for (Py_ssize_t i = 0; i < count; i++) free(reads[i].data);
    free(reads);
    Py_DECREF(spans);
    return contents;
}

typedef struct {
    Buffer buffer;
    bool done;
} Item;

/* A flat buffer is an encoded image; one of shape (height, width, 3) holds pixels. */
static bool load_item(const Buffer *item, const Crop *crop, Output output, Scratch *scratch,
                      uint8_t *out) {
    if (!item->has_shape)
        return load_jpeg(item->data, item->length, choose_view, crop, output, scratch, out);
    if (item->channels != 3 || !item->length || item->length > INT_MAX) return false;
    if (item->length != 3 * item->height * item->width) return false; /* Not a byte a channel. */
    Pixels pixels = {item->data, 3 * (size_t)item->width, 0, 0};
    View view = choose_view((int)item->height, (int)item->width, crop);
    return load_pixels(pixels, view, output, out);
}

/* What a call to `load` asks for, beside its images. */
typedef struct {
    Buffer draws; /* Its `data` is NULL for evaluation. */
    Buffer out;
    int size, short_side;
    int may_scale, simd;
} Job;

static Py_ssize_t image_bytes(const Job *job) { return 3 * (Py_ssize_t)job->size * job->size; }

static bool sizes_agree(const Job *job, Py_ssize_t count) {
    if (job->size < 1 || job->size > MAX_SIZE || job->short_side < job->size) return false;
    if (job->out.length != count * image_bytes(job)) return false;
    return !job->draws.data || job->draws.length == count * DRAWS * (Py_ssize_t)sizeof(double);
}

/* Returns a list that is True for each item that could not be loaded. */
static PyObject *load_items(Item *items, Py_ssize_t count, const Job *job) {
    const double *draws = job->draws.data;
    const bool training = draws != NULL;
    Output output = {.size = job->size, .may_scale = job->may_scale && training, .simd = job->simd};

    Py_BEGIN_ALLOW_THREADS
    Scratch scratch = {0};
    for (Py_ssize_t i = 0; i < count; i++) {
        Crop crop = {.size = job->size, .short_side = job->short_side};
        if (training) crop.draws = draws + i * DRAWS;
        uint8_t *image = (uint8_t *)job->out.data + i * image_bytes(job);
        items[i].done = load_item(&items[i].buffer, &crop, output, &scratch, image);
    }
    free(scratch.data);
    Py_END_ALLOW_THREADS

    PyObject *failed = PyList_New(count);
    if (!failed) return NULL;
    for (Py_ssize_t i = 0; i < count; i++)
        PyList_SetItem(failed, i, PyBool_FromLong(!items[i].done));
    return failed;
}

/* Holds every image's buffer for as long as the GIL is released. */
static PyObject *load_tuple(PyObject *images, const Job *job) {
    Py_ssize_t count = PyTuple_Size(images);
    if (!sizes_agree(job, count)) {
        PyErr_SetString(PyExc_ValueError, "the sizes of the arguments do not agree");
        return NULL;
    }
    Item *items = calloc(count + 1, sizeof(Item));
    if (!items) return PyErr_NoMemory();
    Py_ssize_t held = 0;
    while (held < count && hold_readable(PyTuple_GetItem(images, held), &items[held].buffer))
        held++;
    PyObject *failed = NULL;
    if (held == count) failed = load_items(items, count, job);
    for (Py_ssize_t i = 0; i < count; i++) release_buffer(&items[i].buffer);
    free(items);
    return failed;
}

static PyObject *load(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *list, *draws, *out;
    Job job = {.simd = 1};
    if (!PyArg_ParseTuple(args, "O!OOiip|p", &PyList_Type, &list, &draws, &out, &job.size,
                          &job.short_side, &job.may_scale, &job.simd))
        return NULL;
    PyObject *images = PyList_AsTuple(list);
    if (!images) return NULL;
    PyObject *failed = NULL;
    if (hold_writable(out, &job.out) && (draws == Py_None || hold_readable(draws, &job.draws)))
        failed = load_tuple(images, &job);
    release_buffer(&job.draws);
    release_buffer(&job.out);
    Py_DECREF(images);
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
    if (!module) return NULL;
    const char *resize_kind = resize_has_simd() ? "AVX2" : "portable";
    if (PyModule_AddStringConstant(module, "LIBJPEG", AS_TEXT(LIBJPEG_TURBO_VERSION)) ||
        PyModule_AddStringConstant(module, "RESIZE", resize_kind)) {
        Py_DECREF(module);
        return NULL;
    }
    return module;
}
