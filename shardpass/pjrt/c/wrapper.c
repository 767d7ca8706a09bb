/* A PJRT plugin that is another plugin with shardpass in front of its compiler. `shardpass-pjrt wrap` builds it.
 *
 * It needs no PJRT header: the API only ever appends slots and fields, and those that it touches are declared here.
 * Where the back end must see other arguments than the host's, they are swapped for the length of the call.
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "shardpass.h"

extern const char wrapped_plugin[];
extern const char wrapped_format[]; /* empty if the back end takes what the host sends */
extern const char* const server_command[];

/* The part of the PJRT C API that is touched. */

enum {
  ERROR_DESTROY = 0,
  ERROR_MESSAGE = 1,
  ERROR_GET_CODE = 2,
  PLUGIN_ATTRIBUTES = 4,
  CLIENT_PLATFORM_VERSION = 14,
  CLIENT_COMPILE = 20,
  EXECUTABLE_DESTROY = 40,
  OPTIMIZED_PROGRAM = 48,
  SERIALIZE = 49,
  LOADED_DESTROY = 50,
  GET_EXECUTABLE = 51,
  EXECUTE = 55,
  DESERIALIZE_AND_LOAD = 56,
  TOPOLOGY_PLATFORM_VERSION = 85,
  COMPILE = 89,
  CLIENT_LOAD = 129,
  ERROR_FOR_EACH_PAYLOAD = 132
};
enum { UNKNOWN = 2, INVALID_ARGUMENT = 3, FAILED_PRECONDITION = 9, UNIMPLEMENTED = 12 };
enum { CUSTOM_PARTITIONER_EXTENSION = 2, PHASE_COMPILE_EXTENSION = 9, SHARDINGS_EXTENSION = 19 };
enum { INT64_LIST = 2 };

typedef shardpass_bytes bytes;
typedef void* function(void* args); /* returns an error, or NULL */

typedef struct extension { size_t struct_size; int type; struct extension* next; } extension;
typedef struct { size_t struct_size; extension* extensions; } header;
typedef struct { header head, version; int major, minor; function* slots[]; } pjrt_api;
typedef struct { header head; bytes code, format; } pjrt_program;
typedef struct { header head; bytes name; int type; const int64_t* values; size_t count; } named_value;
typedef struct { header head; const named_value* attributes; size_t count; } attributes_args;
typedef struct { header head; void* object; } object_args;
typedef struct { header head; void* object; bytes text; } text_args;
typedef struct { header head; void* object; int code; } code_args;
typedef struct { header head; void* owner; const pjrt_program* program; bytes options; void* after[2]; } compile_args;
typedef struct { header head; void *loaded, *executable; } get_executable_args;
typedef struct { header head; void* executable; pjrt_program* program; } optimized_program_args;
typedef struct { header head; void* loaded; header* options; } execute_args;
typedef struct { header head; void* executable; bytes data; void* backing; void (*deleter)(void*); } serialize_args;
typedef struct { header head; void* client; bytes data; void* loaded; bytes options; } deserialize_args;
typedef struct { header head; void *client, *executable; bytes options; void* loaded; } load_args;
typedef struct { extension base; function *register_partitioner, *register_batched; } partitioner_extension;
typedef struct { size_t struct_size; bytes name; void* callbacks; } register_partitioner_args;
typedef struct {
  size_t struct_size, instance_size;
  extension* extensions;
  void (*destroy)(void* error);
  void (*message)(const void* error, const char** text, size_t* size);
  int (*code)(const void* error);
  void (*for_each_payload)(const void* error, void* visitor, void* context);
} error_functions;

static const pjrt_api* backend;
static pjrt_api* api;
static shardpass_client* partitioner;

static int reaches(const pjrt_api* table, size_t slot) {
  return sizeof *table + slot * sizeof(function*) < table->head.struct_size;
}

/* A back end may leave any slot empty, and an older table is shorter. */
static int has(int slot) { return backend && reaches(backend, (size_t)slot) && backend->slots[slot]; }

static void* needed(void* memory) {
  if (!memory) fputs("shardpass: out of memory\n", stderr), abort(); /* an error would need memory too */
  return memory;
}

static bytes bytes_of(const char* text) { return (bytes){text, strlen(text)}; }

static int is(bytes given, const char* text) {
  return given.size == strlen(text) && memcmp(given.data, text, given.size) == 0;
}

/* The back end's objects are opaque, so texts are kept beside them. */

typedef struct note {
  const void* object;
  char* text;
  size_t holders; /* a back end may hand out one counted handle many times, and each is destroyed */
  struct note* next;
} note;

static note* stubs;
static note* makers;   /* the identity with which an executable was stored, as its form may not be ours */
static note* messages; /* of our own errors */
static pthread_mutex_t notes_lock = PTHREAD_MUTEX_INITIALIZER;

static note** link_to(note** link, const void* object) {
  while (*link && (*link)->object != object) link = &(*link)->next;
  return link;
}

static void unlink_note(note** link) {
  note* entry = *link;
  *link = entry->next;
  free(entry->text);
  free(entry);
}

/* For each handle that is handed out. NULL or an empty text leaves no note. */
static void hold_note(note** list, const void* object, const char* text) {
  pthread_mutex_lock(&notes_lock);
  note** link = link_to(list, object);
  if (*link && text && strcmp((*link)->text, text) == 0) {
    (*link)->holders++;
  } else {
    if (*link) unlink_note(link); /* that of a freed object, whose address is used again */
    if (text && *text) {
      note* entry = needed(malloc(sizeof *entry));
      *entry = (note){object, needed(strdup(text)), 1, *list};
      *list = entry;
    }
  }
  pthread_mutex_unlock(&notes_lock);
}

static void release_note(note** list, const void* object) {
  pthread_mutex_lock(&notes_lock);
  note** link = link_to(list, object);
  if (*link && --(*link)->holders == 0) unlink_note(link);
  pthread_mutex_unlock(&notes_lock);
}

/* Valid while the object lives. */
static const char* note_of(note** list, const void* object) {
  pthread_mutex_lock(&notes_lock);
  const note* entry = *link_to(list, object);
  pthread_mutex_unlock(&notes_lock);
  return entry ? entry->text : NULL;
}

static void hold_executable(const void* handle, const char* maker, const char* stub) {
  hold_note(&makers, handle, maker);
  hold_note(&stubs, handle, stub);
}

static const char* maker_of(const void* handle) { return note_of(&makers, handle); }
static const char* stub_of(const void* handle) { return note_of(&stubs, handle); }

/* Errors of our own, which the back end must not be given. Newer hosts call the functions that an error starts with. */

typedef struct { const error_functions* functions; int code; } own_error;

static void own_destroy(void* error) { release_note(&messages, error), free(error); }
static int own_code(const void* error) { return ((const own_error*)error)->code; }
static void own_payloads(const void* error, void* visitor, void* context) { (void)error, (void)visitor, (void)context; }

static void own_message(const void* error, const char** text, size_t* size) {
  *size = strlen(*text = note_of(&messages, error));
}

static void* failure(int code, const char* message) {
  static const error_functions functions = {
      sizeof functions, sizeof(own_error), NULL, own_destroy, own_message, own_code, own_payloads};
  own_error* error = needed(malloc(sizeof *error));
  *error = (own_error){&functions, code};
  hold_note(&messages, error, message);
  return error;
}

static void* inner(int slot, void* args) {
  return has(slot) ? backend->slots[slot](args) : failure(UNIMPLEMENTED, "shardpass: the plugin has no such function");
}

static void* error_destroy(void* given) {
  object_args* args = given;
  if (!note_of(&messages, args->object)) return has(ERROR_DESTROY) ? inner(ERROR_DESTROY, args) : NULL;
  own_destroy(args->object);
  return NULL;
}

static void* error_message(void* given) {
  text_args* args = given;
  const char* own = note_of(&messages, args->object);
  if (!own && has(ERROR_MESSAGE)) return inner(ERROR_MESSAGE, args);
  args->text = bytes_of(own ? own : "the plugin failed, and has no function that says why");
  return NULL;
}

static void* error_code(void* given) {
  code_args* args = given;
  const char* own = note_of(&messages, args->object);
  if (!own && has(ERROR_GET_CODE)) return inner(ERROR_GET_CODE, args);
  args->code = own ? own_code(args->object) : UNKNOWN;
  return NULL;
}

static void* error_payloads(void* args) {
  const char* own = note_of(&messages, ((object_args*)args)->object);
  return !own && has(ERROR_FOR_EACH_PAYLOAD) ? inner(ERROR_FOR_EACH_PAYLOAD, args) : NULL;
}

/* The Custom_Partitioner extension, through which JAX offers the callbacks of custom_partitioning. */

static const partitioner_extension* backend_partitioner; /* NULL if the back end has none */
static void* custom_partitioner;

static void* register_partitioner(void* given) {
  register_partitioner_args* args = given;
  if (is(args->name, "CustomSPMDPartitioning")) {
    custom_partitioner = args->callbacks;
    return NULL;
  }
  function* theirs = backend_partitioner ? backend_partitioner->register_partitioner : NULL;
  return theirs ? theirs(args) : NULL;
}

/* The partitioner splits the `num_batch_dims` of any call, so it need not be told. */
static void* register_batched(void* args) {
  const int is_long = backend_partitioner && backend_partitioner->base.struct_size >= sizeof *backend_partitioner;
  return is_long && backend_partitioner->register_batched ? backend_partitioner->register_batched(args) : NULL;
}

/* Compiling. */

/* The newest StableHLO that the back end reads, if it says. */
static const char* stablehlo_version(char* text, size_t size) {
  attributes_args args = {{sizeof args, NULL}, NULL, 0};
  object_args error = {{sizeof error, NULL}, inner(PLUGIN_ATTRIBUTES, &args)};
  if (error.object) return error_destroy(&error), NULL;
  for (const named_value* each = args.attributes; args.count--; each++) {
    if (is(each->name, "stablehlo_current_version") && each->type == INT64_LIST && each->count == 3) {
      snprintf(text, size, "%d.%d.%d", (int)each->values[0], (int)each->values[1], (int)each->values[2]);
      return text;
    }
  }
  return NULL;
}

static void* compile(int slot, compile_args* args, void** executable) {
  const pjrt_program* program = args->program;
  const bytes options = args->options;
  char text[40];
  const shardpass_plugin plugin = {program->format, stablehlo_version(text, sizeof text), custom_partitioner};
  const shardpass_result* result = shardpass_prepare_for(partitioner, program->code, options, &plugin);
  void* error = result->error ? failure(result->error_code, result->error) : NULL;
  if (!error) {
    const bytes came = program->format;
    const int is_converted = *wrapped_format && (is(came, "mlir") || is(came, "hlo") || is(came, "hlo_with_config"));
    pjrt_program local = {program->head, result->program, is_converted ? bytes_of(wrapped_format) : came};
    local.head.struct_size = sizeof local;
    args->program = &local, args->options = result->compile_options;
    error = inner(slot, args);
    args->program = program, args->options = options;
    if (!error) hold_executable(*executable, NULL, result->stub.data);
  }
  shardpass_result_free(result);
  return error;
}

static void* client_compile(void* args) { return compile(CLIENT_COMPILE, args, &((compile_args*)args)->after[0]); }
static void* topology_compile(void* args) { return compile(COMPILE, args, &((compile_args*)args)->after[1]); }

/* Reporting the shardings: every handle of a partitioned executable has its stub. */

static void* get_executable(void* given) {
  get_executable_args* args = given;
  void* error = inner(GET_EXECUTABLE, args);
  if (!error) hold_executable(args->executable, maker_of(args->loaded), stub_of(args->loaded));
  return error;
}

static void* destroy(int slot, object_args* args) {
  release_note(&makers, args->object);
  release_note(&stubs, args->object);
  return inner(slot, args);
}

static void* destroy_executable(void* args) { return destroy(EXECUTABLE_DESTROY, args); }
static void* destroy_loaded(void* args) { return destroy(LOADED_DESTROY, args); }

/* The host asks for the size, with no buffer, and then for the bytes. */
static void* optimized_program(void* given) {
  optimized_program_args* args = given;
  const char* stub = stub_of(args->executable);
  if (!stub) return inner(OPTIMIZED_PROGRAM, args);
  bytes* code = &args->program->code;
  if (code->data && code->size < strlen(stub)) {
    return failure(INVALID_ARGUMENT, "shardpass: the optimized program needs more bytes");
  }
  code->size = strlen(stub);
  if (code->data) memcpy((char*)code->data, stub, code->size);
  args->program->format = bytes_of("mlir");
  return NULL;
}

/* Caches. A serialised executable is its maker's identity, a NUL, the stub, a NUL, and the back end's bytes. Every
 * release has written this, and loads what the others wrote: it is the platform version that keeps caches fresh. */

/* Stands in while the child does not start. A later child may compile, so no other process must have this key. */
static char no_identity[96];

static const char* identity(void) {
  const char* text = shardpass_identity(partitioner);
  return text ? text : no_identity;
}

/* The text must outlive the call, so each distinct one is kept. */
static void* platform_version(int slot, text_args* args) {
  static note* versions;
  args->text = bytes_of("");
  void* error = has(slot) ? inner(slot, args) : NULL;
  if (error) return error;
  char* text;
  if (asprintf(&text, "%.*s\n%s", (int)args->text.size, args->text.data, identity()) < 0) needed(NULL);
  pthread_mutex_lock(&notes_lock);
  note* entry = versions;
  while (entry && strcmp(entry->text, text) != 0) entry = entry->next;
  if (entry) {
    free(text);
  } else {
    *(entry = needed(malloc(sizeof *entry))) = (note){NULL, text, 1, versions};
    versions = entry;
  }
  pthread_mutex_unlock(&notes_lock);
  args->text = bytes_of(entry->text);
  return NULL;
}

static void* client_version(void* args) { return platform_version(CLIENT_PLATFORM_VERSION, args); }
static void* topology_version(void* args) { return platform_version(TOPOLOGY_PLATFORM_VERSION, args); }

static void* serialize(void* given) {
  serialize_args* args = given;
  void* error = inner(SERIALIZE, args);
  if (error) return error;
  const char* maker = maker_of(args->executable);
  if (!maker) maker = identity();
  const char* stub = stub_of(args->executable);
  if (!stub) stub = "";
  size_t size = strlen(maker) + 1 + strlen(stub) + 1 + args->data.size;
  char* data = needed(malloc(size));
  memcpy(stpcpy(stpcpy(data, maker) + 1, stub) + 1, args->data.data, args->data.size);
  if (args->deleter) args->deleter(args->backing);
  args->data = (bytes){data, size}, args->backing = data, args->deleter = free;
  return NULL;
}

/* The host may give again the options of the unpartitioned program. Older hosts have no such field. */
static void* load(int slot, void* args, bytes* options, void** loaded, const char* maker, const char* stub) {
  void* error;
  if (options && options->size) {
    const bytes original = *options;
    const shardpass_result* result = shardpass_prepare_load(partitioner, original, maker);
    *options = result->compile_options;
    error = result->error ? failure(result->error_code, result->error) : inner(slot, args);
    *options = original;
    shardpass_result_free(result);
  } else {
    error = inner(slot, args);
  }
  if (!error) hold_executable(*loaded, maker, stub);
  return error;
}

static void* deserialize(void* given) {
  deserialize_args* args = given;
  const bytes whole = args->data;
  const bytes start = bytes_of("shardpass");
  const int is_ours = whole.size > start.size && memcmp(whole.data, start.data, start.size) == 0;
  const char* gap = is_ours ? memchr(whole.data, 0, whole.size) : NULL;
  const char* end = gap ? memchr(gap + 1, 0, whole.size - (size_t)(gap + 1 - whole.data)) : NULL;
  if (!end || memchr(whole.data, '\n', (size_t)(gap - whole.data))) { /* `register` starts its own with a line */
    return failure(INVALID_ARGUMENT, "shardpass: this executable was not compiled through shardpass-pjrt wrap");
  }
  args->data = (bytes){end + 1, whole.size - (size_t)(end + 1 - whole.data)};
  bytes* options = args->head.struct_size >= sizeof *args ? &args->options : NULL;
  void* error = load(DESERIALIZE_AND_LOAD, args, options, &args->loaded, whole.data, gap + 1);
  args->data = whole;
  return error;
}

static void* client_load(void* given) {
  load_args* args = given;
  return load(CLIENT_LOAD, args, &args->options, &args->loaded, maker_of(args->executable), stub_of(args->executable));
}

/* A back end refuses a host that is older than itself, as torch-xla 2.9 is, for its shorter PJRT_ExecuteOptions.
 * What version 0.81 has added since, a call's location and a list of tasks, is optional: zero means none. */
static void* execute(void* given) {
  enum { OLD_BYTES = 80, NEW_BYTES = 112 };
  execute_args* args = given;
  header* options = args->options;
  if (!options || options->struct_size < OLD_BYTES || options->struct_size >= NEW_BYTES) return inner(EXECUTE, args);
  union { header head; char all[NEW_BYTES]; } longer = {.all = {0}};
  memcpy(&longer, options, options->struct_size);
  longer.head.struct_size = NEW_BYTES;
  args->options = &longer.head;
  void* error = inner(EXECUTE, args);
  args->options = options;
  return error;
}

/* The table. */

static void* copy_of(const void* object) {
  size_t size = ((const header*)object)->struct_size;
  return memcpy(needed(malloc(size)), object, size);
}

/* The back end sees no shardings, so it has none to report, and a compilation in phases would pass us by. The list is
 * its own, so the nodes before one that is unlinked are copied. */
static extension* passed_on(extension* node) {
  if (!node) return NULL;
  extension* rest = passed_on(node->next);
  if (node->type == CUSTOM_PARTITIONER_EXTENSION) {
    backend_partitioner = (const partitioner_extension*)node;
    return rest;
  }
  if (node->type == SHARDINGS_EXTENSION || node->type == PHASE_COMPILE_EXTENSION) return rest;
  if (rest != node->next) (node = copy_of(node))->next = rest;
  return node;
}

static void provide(int slot, function* ours) {
  if (reaches(api, (size_t)slot)) api->slots[slot] = ours;
}

/* A host takes an empty slot for a missing feature, so it stays empty. */
static void override(int slot, function* ours) {
  if (has(slot)) provide(slot, ours);
}

/* Finding files. A word that starts with ORIGIN names one from the wrapper's own folder. */

#define ORIGIN "$ORIGIN/"

static char* joined(const char* first, const char* second) {
  char* text;
  if (asprintf(&text, "%s/%s", first, second) < 0) needed(NULL);
  return text;
}

/* Absolute, as the host may change its working folder before a child starts. */
static const char* own_folder(void) {
  static char* folder;
  Dl_info self;
  if (folder) return folder;
  if (!dladdr(wrapped_plugin, &self)) return ".";
  char* working = getcwd(NULL, 0);
  folder = self.dli_fname[0] == '/' ? needed(strdup(self.dli_fname)) : joined(working ? working : ".", self.dli_fname);
  *strrchr(folder, '/') = 0;
  free(working);
  return folder;
}

static const char* located(const char* word) {
  return strncmp(word, ORIGIN, strlen(ORIGIN)) == 0 ? joined(own_folder(), word + strlen(ORIGIN)) : word;
}

/* A wheel's files lie under PREFIX/lib/pythonX.Y/site-packages, and its commands in PREFIX/bin, which need not be on
 * PATH. A wrapper that lies elsewhere leaves the search to PATH. */
static const char* installed(const char* command) {
  char *folder = joined(own_folder(), ""), *packages = NULL, *found = NULL;
  for (char* at = folder; (at = strstr(at, "-packages/")); at++) packages = at;
  if (packages && !strchr(command, '/')) {
    strcpy(packages, "-packages");
    char* commands = joined(folder, "../../../bin");
    found = joined(commands, command);
    free(commands);
  }
  free(folder);
  if (found && access(found, X_OK) == 0) return found;
  free(found);
  return command;
}

static shardpass_client* open_partitioner(void) {
  size_t count = 0;
  while (server_command[count]) count++;
  const char** command = needed(calloc(count + 1, sizeof *command));
  for (size_t i = 0; i < count; i++) command[i] = i ? located(server_command[i]) : installed(server_command[i]);
  shardpass_client* client = needed(shardpass_open(command, 0));
  for (size_t i = 0; i < count; i++) {
    if (command[i] != server_command[i]) free((char*)command[i]);
  }
  free(command);
  return client;
}

static const char* plugin_path;
static char load_failure[1024];

static void* refuse(void* args) { return (void)args, failure(FAILED_PRECONDITION, load_failure); }

/* Hosts crash on a null table, so without a back end there is one whose every call says why. */
static pjrt_api* refusing_table(const char* cause) {
  enum { MINOR = 81, SLOTS = 118 }; /* a version, and how many functions it has */
  snprintf(load_failure, sizeof load_failure, "shardpass: cannot load the plugin %s: %s", plugin_path, cause);
  const size_t size = sizeof(pjrt_api) + SLOTS * sizeof(function*);
  pjrt_api* table = needed(calloc(1, size));
  table->head.struct_size = size, table->version.struct_size = sizeof(header) + 2 * sizeof(int), table->minor = MINOR;
  for (int slot = 0; slot < SLOTS; slot++) table->slots[slot] = refuse;
  return table;
}

static const char* load_backend(void) {
  const pjrt_api* (*get_api)(void) = NULL;
  void* library = dlopen(plugin_path = located(wrapped_plugin), RTLD_LAZY | RTLD_LOCAL);
  if (library) *(void**)&get_api = dlsym(library, "GetPjrtApi");
  if (!get_api) return dlerror();
  const pjrt_api* table = get_api();
  if (!table || table->major != 0) return "it has no table of PJRT's major version 0";
  backend = table;
  return NULL;
}

static void make_table(void) {
  const char* cause = load_backend();
  api = backend ? copy_of(backend) : refusing_table(cause);
  provide(ERROR_DESTROY, error_destroy);
  provide(ERROR_MESSAGE, error_message);
  provide(ERROR_GET_CODE, error_code);
  provide(ERROR_FOR_EACH_PAYLOAD, error_payloads);
  if (!backend) return;
  partitioner = open_partitioner();
  snprintf(no_identity, sizeof no_identity, "shardpass, which does not start in process %ld at %lld", (long)getpid(),
           (long long)time(NULL));
  static partitioner_extension ours = {
      {sizeof ours, CUSTOM_PARTITIONER_EXTENSION, NULL}, register_partitioner, register_batched};
  ours.base.next = passed_on(api->head.extensions);
  api->head.extensions = &ours.base;
  provide(OPTIMIZED_PROGRAM, optimized_program);
  override(CLIENT_COMPILE, client_compile);
  override(COMPILE, topology_compile);
  override(GET_EXECUTABLE, get_executable);
  override(EXECUTABLE_DESTROY, destroy_executable);
  override(LOADED_DESTROY, destroy_loaded);
  provide(CLIENT_PLATFORM_VERSION, client_version);
  override(TOPOLOGY_PLATFORM_VERSION, topology_version);
  override(SERIALIZE, serialize);
  override(DESERIALIZE_AND_LOAD, deserialize);
  override(CLIENT_LOAD, client_load);
  override(EXECUTE, execute);
}

__attribute__((visibility("default"))) const pjrt_api* GetPjrtApi(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, make_table);
  return api;
}
