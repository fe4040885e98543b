package client

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

const filePrefix = "belay-platform-"

// Candidate is a program that may be a plugin.
type Candidate struct {
	// Name is the platform's value for --device.
	Name string
	// Path is the executable. It is never looked up in PATH.
	Path string
	// Args are its arguments.
	Args []string
}

// Find lists every belay-platform-<name> in dirs, in their order and then by
// name, with absolute paths. It includes the shadowed and the broken: [Start]
// says why one is unusable. An empty or repeated entry of dirs is skipped. The
// error reports each directory that cannot be read; the others are still listed.
func Find(dirs []string) ([]Candidate, error) {
	var found []Candidate
	var errs []error
	seen := map[string]bool{}
	for _, dir := range dirs {
		if dir == "" {
			continue
		}
		abs, err := filepath.Abs(dir)
		var entries []fs.DirEntry
		if err == nil && !seen[abs] {
			seen[abs] = true
			entries, err = os.ReadDir(abs)
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("plugin directory %s: %w", dir, withoutPath(err)))
		}
		for _, entry := range entries {
			if name, ok := strings.CutPrefix(entry.Name(), filePrefix); ok && name != "" {
				found = append(found, Candidate{Name: name, Path: filepath.Join(abs, entry.Name())})
			}
		}
	}
	return found, errors.Join(errs...)
}

// withoutPath drops the operation and the path from a file error.
func withoutPath(err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return pathErr.Err
	}
	return err
}

// checkFile says why a file must not or cannot be run.
func checkFile(path, wantSHA256 string) error {
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		if target, err := os.Readlink(path); err == nil {
			return fmt.Errorf("plugin %s is a link to %s, which does not exist", path, target)
		}
		return fmt.Errorf("plugin %s does not exist", path)
	case err != nil:
		return fmt.Errorf("plugin %s: %w", path, withoutPath(err))
	case !info.Mode().IsRegular():
		return fmt.Errorf("plugin %s is not a regular file", path)
	case unix.Access(path, unix.X_OK) != nil:
		return fmt.Errorf("plugin %s is not executable (mode %04o): run chmod +x on it", path, info.Mode().Perm())
	case writableByOthers(info):
		return fmt.Errorf("plugin %s is writable by others (mode %04o): run chmod go-w on it", path, info.Mode().Perm())
	case wantSHA256 == "":
		return nil
	}
	sum, err := fileSHA256(path)
	if err != nil {
		return fmt.Errorf("plugin %s cannot be read for its checksum: %w", path, withoutPath(err))
	}
	if !strings.EqualFold(sum, wantSHA256) {
		return fmt.Errorf("plugin %s has the wrong checksum: its SHA-256 is %s, not %s", path, sum, wantSHA256)
	}
	return nil
}

// writableByOthers trusts root's group and the user's own, which is what a
// build under umask 002 leaves writable.
func writableByOthers(info fs.FileInfo) bool {
	gid := int(info.Sys().(*syscall.Stat_t).Gid)
	foreignGroup := gid != 0 && gid != os.Getegid()
	return info.Mode()&0o002 != 0 || (info.Mode()&0o020 != 0 && foreignGroup)
}

func fileSHA256(path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer func() { _ = f.Close() }()
	hash := sha256.New()
	if _, err := io.Copy(hash, f); err != nil {
		return "", err
	}
	return hex.EncodeToString(hash.Sum(nil)), nil
}
