/* A plugin whose function table comes from faulty_plugin.py. Its host must be Python. */
#include <stddef.h>

int PyGILState_Ensure(void);
void PyGILState_Release(int);
void* PyImport_ImportModule(const char*);
void* PyObject_CallMethod(void*, const char*, const char*, ...);
void* PyCapsule_GetPointer(void*, const char*);

const void* GetPjrtApi(void) {
  const int state = PyGILState_Ensure();
  void* module = PyImport_ImportModule("faulty_plugin");
  void* capsule = module ? PyObject_CallMethod(module, "capsule", NULL) : NULL;
  const void* table = capsule ? PyCapsule_GetPointer(capsule, "pjrt_c_api") : NULL;
  PyGILState_Release(state);
  return table;
}
