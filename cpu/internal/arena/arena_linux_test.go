package arena

import (
	"os"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestBufferTakesMemoryOnlyWhereWritten(t *testing.T) {
	var a Arena
	defer func() { assert.NoError(t, a.Close()) }()
	buffer, err := a.Bytes(1 << 30)
	require.NoError(t, err)
	buffer[0], buffer[500<<20] = 1, 1

	pages := make([]byte, len(buffer)/os.Getpagesize())
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&buffer[0])), uintptr(len(buffer)), uintptr(unsafe.Pointer(&pages[0])))
	require.Zero(t, errno)
	resident := 0
	for _, page := range pages {
		resident += int(page & 1)
	}
	assert.Equal(t, 2, resident)
}

func TestBuffersAreAlignedAndApart(t *testing.T) {
	a := Arena{Huge: true}
	defer func() { assert.NoError(t, a.Close()) }()
	var buffers [][]byte
	for i, size := range []int{2, 100, 5000, chunk - 64, 3 * hugePage, 3} {
		buffer, err := a.Bytes(size)
		require.NoError(t, err)
		require.Len(t, buffer, size)
		assert.Zero(t, uintptr(unsafe.Pointer(&buffer[0]))%64)
		buffer[0], buffer[size-1] = byte(i), byte(i)
		buffers = append(buffers, buffer)
	}
	for i, buffer := range buffers {
		assert.Equal(t, []byte{byte(i), byte(i)}, []byte{buffer[0], buffer[len(buffer)-1]})
	}
}

func TestImpossibleSizeIsAnError(t *testing.T) {
	_, err := new(Arena).Bytes(1 << 60)
	assert.ErrorContains(t, err, "cannot map 1099511627776 MiB of memory")
}
