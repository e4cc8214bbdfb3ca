#pragma once
#include <cstdlib>
inline float tune(const char* name, float usual) {
  const char* v = getenv(name);
  return v ? atof(v) : usual;
}
