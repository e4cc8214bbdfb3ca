#pragma once

#include "trelliq/bench.hpp"
#include "trelliq/cache.hpp"
#include "trelliq/cursor.hpp"
#include "trelliq/engine.hpp"
#include "trelliq/error.hpp"
#include "trelliq/media.hpp"
#include "trelliq/model.hpp"
#include "trelliq/request.hpp"
#include "trelliq/sampling.hpp"
#include "trelliq/vision.hpp"
