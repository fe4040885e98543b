// Package simtest builds the stand-in for the CANN libraries for tests. It needs make and a C compiler.
//
// A process can load only one layout, because both have a libnnopbase.so.
package simtest

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/gofrs/flock"
	"github.com/stretchr/testify/require"
)

// Build returns a value for ASCEND_HOME_PATH whose lib64 holds the libraries as current CANN releases split them.
// The folder is shared between tests and processes: do not change it.
func Build(t testing.TB) (home string) {
	t.Helper()
	return build(t, "split")
}

// BuildLegacy is Build for the older layout, with libascendcl.so and one libopapi.so.
func BuildLegacy(t testing.TB) (home string) {
	t.Helper()
	return build(t, "legacy")
}

func build(t testing.TB, layout string) string {
	t.Helper()
	digest, err := hashSources(sourceDir())
	require.NoError(t, err)
	cache, err := os.UserCacheDir()
	require.NoError(t, err)
	home := filepath.Join(cache, "belay", "cann-sim", layout+"-"+digest)
	require.NoError(t, buildOnce(home, layout))
	return home
}

func sourceDir() string {
	_, file, _, _ := runtime.Caller(0)
	return filepath.Join(filepath.Dir(file), "..", "..", "..", "ascend", "sim")
}

// hashSources covers everything that decides the build. Reading the files also
// tells go test to drop its cached results when one of them changes.
func hashSources(dir string) (string, error) {
	hash := sha256.New()
	hash.Write(fmt.Appendln(nil, runtime.GOARCH, os.Getenv("CC"), os.Getenv("CFLAGS"), os.Getenv("LDFLAGS")))
	sources := os.DirFS(dir)
	err := fs.WalkDir(sources, ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		text, err := fs.ReadFile(sources, path)
		hash.Write(fmt.Appendln(nil, path, len(text)))
		hash.Write(text)
		return err
	})
	return fmt.Sprintf("%x", hash.Sum(nil)[:8]), err
}

// buildOnce makes home appear whole or not at all. The lock only saves other processes the work.
func buildOnce(home, layout string) error {
	if err := os.MkdirAll(filepath.Dir(home), 0o755); err != nil {
		return err
	}
	lock := flock.New(filepath.Join(filepath.Dir(home), layout+".lock"))
	if err := lock.Lock(); err != nil {
		return err
	}
	defer func() { _ = lock.Unlock() }()
	if _, err := os.Stat(home); err == nil {
		return nil
	}
	partial, err := os.MkdirTemp(filepath.Dir(home), "partial-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(partial) }()
	cmd := exec.Command("make", "-s", "-j2", "-C", sourceDir(), "OUT="+partial, "LAYOUT="+layout)
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("build the CANN stand-in: %w\n%s", err, output)
	}
	return os.Rename(partial, home)
}
