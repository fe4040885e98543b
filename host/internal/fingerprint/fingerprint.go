// Package fingerprint makes sure that a restarted plugin loads the same
// checkpoint as the first one did. It works on the files alone, so it needs
// nothing of the plugin.
//
// A file whose metadata is as it was has not changed. One whose metadata differs
// may only have been touched, or moved away and back, so its content decides.
// Start-up must not wait for gigabytes to be hashed, so that happens afterwards,
// and until then any difference in a large file counts as a change.
package fingerprint

import (
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/belay-engine/belay/internal/gguf"
)

const (
	// startupBytes is how much Take hashes, in all.
	startupBytes = 16 << 20
	chunkBytes   = 1 << 20
	// idleFactor is how much longer background hashing sleeps than it works.
	idleFactor = 9
	// writeGrace is how long after its last write a file may still be on its way back.
	writeGrace = time.Second
)

// ErrChanged marks a checkpoint that is no longer the one that was loaded.
// Other errors of this package, such as a missing file, may pass.
var ErrChanged = errors.New("the checkpoint has changed since it was loaded")

// Fingerprint records the files of a checkpoint that a plugin may read.
type Fingerprint struct {
	dir  string
	seed maphash.Seed
	// named is set if the plugin is told which files to read, so that no other can take their place.
	named bool
	// next is the record of another checkpoint that is loaded with this one, or nil.
	next *Fingerprint

	mu    sync.Mutex // guards the files' fields other than name
	files []*file
}

type file struct {
	name   string
	stamp  stamp
	hash   uint64
	hashed bool
}

// Take records the checkpoint in a folder or a GGUF file. A file that cannot be read is
// left for the plugin to report. It also records any others that are named and not empty.
func Take(ctx context.Context, model string, others ...string) (_ *Fingerprint, err error) {
	f := &Fingerprint{dir: model, seed: maphash.MakeSeed(), named: gguf.IsFile(model)}
	if len(others) > 0 && others[0] != "" {
		if f.next, err = Take(ctx, others[0], others[1:]...); err != nil {
			return nil, err
		}
	}
	var names []string
	if f.named {
		f.dir, names = filepath.Dir(model), gguf.Parts(filepath.Base(model))
	} else if names, err = modelFiles(model); err != nil {
		return nil, err
	}
	budget := int64(startupBytes)
	for _, name := range names {
		s, err := stampOf(f.path(name))
		if err != nil {
			continue
		}
		file := &file{name: name, stamp: s}
		if s.size <= budget {
			budget -= s.size
			file.hash, err = f.hash(ctx, name, 0)
			file.hashed = err == nil
		}
		f.files = append(f.files, file)
	}
	return f, nil
}

// HashLargeFiles hashes the files that Take did not, on a tenth of one core. It
// returns when it is done or ctx ends, and may run beside the other methods.
func (f *Fingerprint) HashLargeFiles(ctx context.Context) {
	if f.next != nil {
		defer f.next.HashLargeFiles(ctx)
	}
	for _, file := range f.files {
		f.mu.Lock()
		hashed := file.hashed
		f.mu.Unlock()
		if hashed {
			continue
		}
		hash, hashErr := f.hash(ctx, file.name, idleFactor)
		after, err := stampOf(f.path(file.name))
		f.mu.Lock()
		file.hash, file.hashed = hash, hashErr == nil && err == nil && after == file.stamp
		f.mu.Unlock()
	}
}

// Guard calls load if the checkpoint is the one recorded, and returns load's
// error. It fails if a file changed meanwhile, even back again, since load may
// then have read either version.
func (f *Fingerprint) Guard(ctx context.Context, load func() error) error {
	if inner := load; f.next != nil {
		load = func() error { return f.next.Guard(ctx, inner) }
	}
	folder, err := folderStampOf(f.dir)
	if err != nil {
		return err
	}
	if err := f.verify(ctx); err != nil {
		return err
	}
	loadErr := load()
	if path := f.firstDisturbed(folder); path != "" {
		return fmt.Errorf("%s changed while the model was being loaded; leave the checkpoint alone until it has loaded", path)
	}
	return loadErr
}

// verify compares the files with the record. A lasting change is reported before
// an error that may pass.
func (f *Fingerprint) verify(ctx context.Context) error {
	added, passing := f.firstAdded()
	if added != "" {
		return fmt.Errorf("%w: %s was added", ErrChanged, added)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, file := range f.files {
		if err := f.verifyFile(ctx, file); errors.Is(err, ErrChanged) {
			return err
		} else if passing == nil {
			passing = err
		}
	}
	return passing
}

// verifyFile takes over the file's present metadata if its content is the same.
func (f *Fingerprint) verifyFile(ctx context.Context, file *file) error {
	path := f.path(file.name)
	now, err := stampOf(path)
	if err != nil {
		return err
	}
	same := now == file.stamp
	// A small file is always hashed, since some file systems keep coarse times.
	if file.hashed && now.size == file.stamp.size && (!same || now.size <= startupBytes) {
		hash, err := f.hash(ctx, file.name, 0)
		if err != nil {
			return err
		}
		same = hash == file.hash
	}
	switch {
	case same:
		file.stamp = now
		return nil
	case time.Since(time.Unix(0, now.changed)).Abs() < writeGrace:
		return fmt.Errorf("%s is being written", path)
	}
	return fmt.Errorf("%w: %s was modified or replaced", ErrChanged, path)
}

// firstDisturbed returns a path whose metadata is not as verify left it, or "".
func (f *Fingerprint) firstDisturbed(folder stamp) string {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, file := range f.files {
		if now, err := stampOf(f.path(file.name)); err != nil || now != file.stamp {
			return f.path(file.name)
		}
	}
	added, err := f.firstAdded()
	if err != nil || added == "" && wasMoved(f.dir, folder) {
		return f.dir
	}
	return added
}

// firstAdded returns the path of a new file that could take the place of a
// recorded one, or "".
func (f *Fingerprint) firstAdded() (string, error) {
	if f.named {
		return "", nil
	}
	entries, err := os.ReadDir(f.dir)
	for _, entry := range entries {
		name := entry.Name()
		if !decidesWeights(name) || slices.ContainsFunc(f.files, func(file *file) bool { return file.name == name }) {
			continue
		}
		if _, err := stampOf(f.path(name)); err == nil {
			return f.path(name), nil
		}
	}
	return "", err
}

// hash reads a file, and after each chunk sleeps idle times as long as that took.
func (f *Fingerprint) hash(ctx context.Context, name string, idle int) (uint64, error) {
	in, err := os.Open(f.path(name))
	if err != nil {
		return 0, err
	}
	defer func() { _ = in.Close() }()
	var hash maphash.Hash
	hash.SetSeed(f.seed)
	buffer := make([]byte, chunkBytes)
	for {
		began := time.Now()
		n, err := in.Read(buffer)
		_, _ = hash.Write(buffer[:n]) // It never fails.
		if err == io.EOF {
			return hash.Sum64(), nil
		} else if err != nil {
			return 0, err
		}
		select {
		case <-time.After(time.Duration(idle) * time.Since(began)):
		case <-ctx.Done():
			return 0, ctx.Err()
		}
	}
}

func (f *Fingerprint) path(name string) string { return filepath.Join(f.dir, name) }
