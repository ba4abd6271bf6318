// Redirects libc10's imports of posix_memalign and free. Unlike LD_PRELOAD, this works in a running process and leaves
// every other library's allocations alone.
#include "allocations.h"

#include <link.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <map>
#include <mutex>
#include <string_view>

namespace {

std::mutex allocation_mutex;
// Never destroyed, because torch frees tensors during exit.
auto& allocation_ends = *new std::map<uint64_t, uint64_t>;

int allocate_tracked(void** pointer, size_t alignment, size_t size) {
  if (const int status = posix_memalign(pointer, alignment, size)) return status;
  const std::lock_guard lock(allocation_mutex);
  allocation_ends[uint64_t(*pointer)] = uint64_t(*pointer) + size;
  return 0;
}

void free_tracked(void* pointer) {
  {
    const std::lock_guard lock(allocation_mutex);
    allocation_ends.erase(uint64_t(pointer));
  }
  free(pointer);
}

// Overwrites the global offset table's entries for the function `name`. Returns whether there were any.
bool redirect_import(const dl_phdr_info& library, std::string_view name, void* replacement) {
  std::map<int64_t, uint64_t> tags;
  for (const auto* header = library.dlpi_phdr; header != library.dlpi_phdr + library.dlpi_phnum; ++header) {
    if (header->p_type != PT_DYNAMIC) continue;
    const auto* entry = reinterpret_cast<const Elf64_Dyn*>(library.dlpi_addr + header->p_vaddr);
    for (; entry->d_tag != DT_NULL; ++entry) tags[entry->d_tag] = entry->d_un.d_val;
  }
  const auto* symbols = reinterpret_cast<const Elf64_Sym*>(tags[DT_SYMTAB]);
  const auto* names = reinterpret_cast<const char*>(tags[DT_STRTAB]);
  const uint64_t page_size = getpagesize();
  bool is_redirected = false;
  for (const auto& [table_tag, size_tag] : {std::pair{DT_JMPREL, DT_PLTRELSZ}, std::pair{DT_RELA, DT_RELASZ}}) {
    const auto* relocations = reinterpret_cast<const Elf64_Rela*>(tags[table_tag]);
    for (size_t index = 0; index < tags[size_tag] / sizeof(Elf64_Rela); ++index) {
      if (names + symbols[ELF64_R_SYM(relocations[index].r_info)].st_name != name) continue;
      const uint64_t slot = library.dlpi_addr + relocations[index].r_offset;
      if (mprotect(reinterpret_cast<void*>(slot & -page_size), page_size, PROT_READ | PROT_WRITE)) return false;
      *reinterpret_cast<void**>(slot) = replacement;
      is_redirected = true;
    }
  }
  return is_redirected;
}

int redirect_c10_allocator(dl_phdr_info* library, size_t, void*) {
  return std::string_view(library->dlpi_name).ends_with("/libc10.so") &&
         redirect_import(*library, "free", reinterpret_cast<void*>(free_tracked)) &&
         redirect_import(*library, "posix_memalign", reinterpret_cast<void*>(allocate_tracked));
}

}  // namespace

bool start_tracking_allocations() {
  static const bool is_tracking = [] {
    const auto unlock = [] { allocation_mutex.unlock(); };
    pthread_atfork([] { allocation_mutex.lock(); }, unlock, unlock);
    return dl_iterate_phdr(redirect_c10_allocator, nullptr) != 0;
  }();
  return is_tracking;
}

bool find_allocation(uint64_t address, uint64_t* begin, uint64_t* end) {
  const std::lock_guard lock(allocation_mutex);
  auto entry = allocation_ends.upper_bound(address);
  if (entry == allocation_ends.begin() || address > (--entry)->second) return false;
  *begin = entry->first, *end = entry->second;
  return true;
}
