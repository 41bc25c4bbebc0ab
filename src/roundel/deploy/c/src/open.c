/* Finds the package that a path stands for, maps it, and checks that it suits this machine.

   Only a path that is named as a package is taken for one. A model's own bytes are never parsed or
   executed: they are only compared with the checksum in the package beside it. */
#include "package.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#ifndef ROUNDEL_PLATFORM
#error "define ROUNDEL_PLATFORM as the name that roundel compile --platform takes, in quotes"
#endif

#define COMPILED_NAME "model.roundel"
#define PACKAGE_SUFFIX ".nnpkg"
/* Room for a path, and for the names that are added to it. */
typedef char Path[MAX_PATH_BYTES + 64];

static NNFW_STATUS cannot_read(const char *path, Error *error) {
  return FAIL(error, "cannot read %s: %s", path, strerror(errno));
}

/* Maps a regular file, and describes it in `about`. An empty one has no data. */
static NNFW_STATUS map_file(const char *path, Mapping *file, struct stat *about, Error *error) {
  /* Opening a pipe would otherwise wait for its writer. */
  int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return cannot_read(path, error);
  NNFW_STATUS status = OK;
  if (fstat(descriptor, about) || !S_ISREG(about->st_mode)) {
    status = FAIL(error, "%s is not a regular file", path);
  } else if ((uint64_t)about->st_size > PTRDIFF_MAX) {
    status = roundel_out_of_memory(error);
  } else if (about->st_size) {
    size_t size = (size_t)about->st_size;
    void *pages = mmap(NULL, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (pages == MAP_FAILED) {
      status = cannot_read(path, error);
    } else {
      *file = (Mapping){pages, size};
    }
  }
  close(descriptor);
  return status;
}

NNFW_STATUS roundel_map_file(const char *path, Mapping *file, Error *error) {
  struct stat about;
  return map_file(path, file, &about, error);
}

void roundel_unmap(Mapping file) {
  if (file.data) munmap((void *)file.data, file.size);
}

static bool has_suffix(const char *path, const char *suffix) {
  size_t length = strlen(path), wanted = strlen(suffix);
  return length >= wanted && !strcasecmp(path + length - wanted, suffix);
}

static bool is_named_as_model(const char *path) {
  return has_suffix(path, ".circle") || has_suffix(path, ".tflite") || has_suffix(path, ".onnx") ||
         has_suffix(path, ".recipe");
}

static bool is_compiled_folder(const char *folder) {
  static const char LISTED[] = "\"" COMPILED_NAME "\"";
  Path path;
  Mapping manifest = {0};
  struct stat about;
  Error ignored = {.quiet = true};
  strcat(strcpy(path, folder), "/metadata/MANIFEST");
  map_file(path, &manifest, &about, &ignored);
  bool is_listed = manifest.data && memmem(manifest.data, manifest.size, LISTED, strlen(LISTED));
  roundel_unmap(manifest);
  return is_listed;
}

/* Fails with the command that compiles the model, whose path is quoted for a shell. */
static NNFW_STATUS ask_to_compile(const char *model, const char *problem, Error *error) {
  char quoted[NNFW_MAX_ERROR_LENGTH] = "";
  for (const char *c = model; *c; c++) {
    roundel_append(quoted, sizeof quoted, *c == '\'' ? "'\\'%c" : "%c", *c);
  }
  return FAIL(error, "%s %s; run: roundel compile '%s%s' --platform " ROUNDEL_PLATFORM, model,
              problem, *model == '-' ? "./" : "", quoted);
}

static NNFW_STATUS open_file(Package *package, const char *path, struct stat *about, Error *error) {
  TRY(map_file(path, &package->file, about, error));
  if (package->file.data) madvise((void *)package->file.data, package->file.size, MADV_HUGEPAGE);
  TRY(roundel_read_index(package, error));
  if (strcmp(package->platform, ROUNDEL_PLATFORM)) {
    return FAIL(error,
                "%s is compiled for %s, and this is " ROUNDEL_PLATFORM
                "; compile the model with --platform " ROUNDEL_PLATFORM,
                path, package->platform);
  }
  return OK;
}

static NNFW_STATUS open_folder(Package *package, const char *folder, struct stat *about,
                               Error *error) {
  Path path;
  return open_file(package, strcat(strcpy(path, folder), "/" COMPILED_NAME), about, error);
}

static NNFW_STATUS open_beside(Package *package, const char *model, Error *error) {
  Path folder;
  struct stat compiled, source;
  if (!is_compiled_folder(strcat(strcpy(folder, model), PACKAGE_SUFFIX))) {
    return ask_to_compile(model, "is not compiled, and has no package beside it", error);
  }
  TRY(open_folder(package, folder, &compiled, error));
  if (!package->source_size) {
    return FAIL(error, "%s did not come from one file alone, so load it by its own name", folder);
  }
  Mapping file = {0};
  TRY(map_file(model, &file, &source, error));
  bool is_same = file.size == package->source_size &&
                 roundel_checksum(file.data, file.size) == package->source_checksum;
  roundel_unmap(file);
  if (!is_same) {
    return ask_to_compile(model, "is not the file that the package beside it came from", error);
  }
  /* In a shared folder, anyone could put code beside a model. */
  if (compiled.st_uid && compiled.st_uid != source.st_uid && compiled.st_uid != geteuid()) {
    return FAIL(error, "%s belongs to another user than the model; to trust it, load it by name",
                folder);
  }
  return OK;
}

NNFW_STATUS roundel_open_package(Package *package, const char *given, Error *error) {
  Path path;
  size_t length = strnlen(given, MAX_PATH_BYTES);
  if (length == MAX_PATH_BYTES) return FAIL(error, "the path has over %zu bytes", length - 1);
  strcpy(path, given);
  while (length > 1 && path[length - 1] == '/') path[--length] = '\0';
  struct stat about;
  if (stat(path, &about)) return cannot_read(path, error);
  if (!S_ISDIR(about.st_mode)) {
    return has_suffix(path, ".roundel") ? open_file(package, path, &about, error)
                                        : open_beside(package, path, error);
  }
  if (is_named_as_model(path)) return FAIL(error, "%s is named as a model, but is a folder", path);
  if (is_compiled_folder(path)) return open_folder(package, path, &about, error);
  return ask_to_compile(path, "is not compiled: load the folder that this command writes", error);
}

NNFW_STATUS roundel_pick_instruction_set(const Package *package, const InstructionSet **picked,
                                         Error *error) {
  char names[256] = "";
  FOR_EACH(const InstructionSet, set, package->instruction_sets) {
    bool runs = true;
    FOR_EACH(const char *, feature, set->features) runs = runs && roundel_cpu_has(*feature);
    if (runs) {
      *picked = set;
      return OK;
    }
    roundel_append(names, sizeof names, "%s%s", *names ? ", " : "", set->name);
  }
#if defined(__arm__)
  if (!roundel_cpu_has("neon")) {
    return FAIL(error, "this CPU has no NEON, which packages need; use C from roundel export");
  }
#endif
  return FAIL(error,
              "the package has no code for this CPU, but only for %s; compile it without --target",
              names);
}

void roundel_close_package(Package *package) {
  roundel_unmap(package->file);
  roundel_free_region(&package->region);
  *package = (Package){0};
}
