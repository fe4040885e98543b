package arena

import "golang.org/x/sys/unix"

func advise(mapping []byte, huge bool) {
	advice := unix.MADV_NOHUGEPAGE
	if huge {
		advice = unix.MADV_HUGEPAGE
	}
	_ = unix.Madvise(mapping, advice) // A kernel without huge pages refuses, and is only slower.
}
