package hub

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

// stagedCommit names the one snapshot of a staging cache.
const stagedCommit = "next"

// modelScopeUpdate brings a revision's folder in ModelScope's cache up to date.
//
// That folder is overwritten in place, so a download straight into it could be
// interrupted between two versions of the model. Files therefore gather in a
// staging cache, as they would for Hugging Face, and move once all are there.
type modelScopeUpdate struct {
	modelScopeListing
	repo    *repository
	folder  string
	private string
	// differing maps a file's path to the stamp that it had when it was found to differ.
	differing sync.Map
}

func (r *repository) resolveOnModelScope(ctx context.Context) (string, error) {
	if !strings.Contains(r.name, "/") {
		return "", fmt.Errorf("%s is not a folder, and a name on ModelScope looks like owner/model", r.name)
	}
	layout := modelScopeCache{root: r.env.cacheDir, repo: r.name}
	dir, folder := layout.locate(r.revision)
	r.cache = cache{dir: dir, snapshots: filepath.Dir(folder), part: r.cache.part, choice: r.cache.choice}
	u := &modelScopeUpdate{repo: r, folder: folder, private: privateFolder(dir, r.revision)}
	return r.refresh(ctx, u.snapshot(), func(usable bool) (_ string, err error) {
		if u.modelScopeListing, err = r.client.listModelScope(ctx, r.revision, usable); err != nil {
			return "", err
		}
		if usable && u.isCurrent(ctx) {
			return u.snapshot(), nil
		}
		lock, err := r.lock(ctx, layout.repositoryLock(layout.root), exclusive, "waiting for another download of the same model")
		if err != nil {
			return "", err
		}
		defer func() { _ = lock.Unlock() }()
		return u.snapshot(), u.run(ctx)
	})
}

// snapshot is the folder's name in the repository's cache.
func (u *modelScopeUpdate) snapshot() string        { return filepath.Base(u.folder) }
func (u *modelScopeUpdate) path(name string) string { return filepath.Join(u.folder, name) }
func (u *modelScopeUpdate) record(name string) string {
	return filepath.Join(u.private, "verified", name)
}

func (u *modelScopeUpdate) staging() cache {
	folder, c := "staging", u.repo.cache
	if c.part == ggufOnly { // Finishing one file must not discard what another has gathered.
		folder += "-" + url.PathEscape(c.choice)
	}
	staging := newCache(filepath.Join(u.private, folder), u.repo.name, c.part)
	staging.choice = c.choice
	return staging
}

// isCurrent reports whether the folder needs no change, and so no lock or write access.
func (u *modelScopeUpdate) isCurrent(ctx context.Context) bool {
	var differs atomic.Bool
	var group errgroup.Group
	group.SetLimit(parallelFiles)
	for _, name := range withTemplates(u.repo.cache.wanted(u.snapshot()), u.list(ctx, "")) {
		group.Go(func() error {
			if file, listed := u.files[name]; listed && !u.matches(ctx, file) || u.isWithdrawn(name) {
				differs.Store(true)
			}
			return nil
		})
	}
	return group.Wait() == nil && !differs.Load()
}

// isWithdrawn reports whether the folder has a file that the hub no longer
// has. A small file that Belay has never seen on the hub is the user's own.
func (u *modelScopeUpdate) isWithdrawn(name string) bool {
	_, listed := u.files[name]
	return !listed && exists(u.path(name)) && (exists(u.record(name)) || isWeights(strings.TrimSuffix(name, indexSuffix)))
}

// stamp changes whenever a file is written.
func stamp(path string) string {
	info, err := os.Stat(path)
	if err != nil {
		return ""
	}
	return fmt.Sprintf("%d@%d", info.Size(), info.ModTime().UnixNano())
}

// recordedHash returns a file's hash, if it has not been written since it was checked.
func (u *modelScopeUpdate) recordedHash(name string) string {
	data, _ := os.ReadFile(u.record(name)) // Without a record the file is read again.
	if hash, then, _ := strings.Cut(string(data), " "); then == stamp(u.path(name)) {
		return hash
	}
	return ""
}

// matches reports whether the folder has the hub's file. Each version of a file is read only once.
func (u *modelScopeUpdate) matches(ctx context.Context, file remoteFile) bool {
	path := u.path(file.name)
	if hash := u.recordedHash(file.name); hash != "" || !hasSize(path, file.size) {
		return hash != "" && hash == file.hash
	}
	before := stamp(path)
	if then, _ := u.differing.Load(path); then == before {
		return false
	}
	f, err := os.Open(path)
	if err != nil {
		return false
	}
	defer func() { _ = f.Close() }()
	if isWeights(path) {
		u.repo.logger.Info("checking a cached file against the hub's hash", "file", path)
	}
	hash, err := hashLike(file.hash, readerFunc(func(p []byte) (int, error) {
		if ctx.Err() != nil {
			return 0, ctx.Err()
		}
		return f.Read(p)
	}), file.size)
	if err != nil || hash != file.hash {
		u.differing.Store(path, before)
		return false
	}
	_ = writeFile(u.record(file.name), hash+" "+before) // A read-only cache is checked at each start.
	return true
}

// stat also links the file into the staging cache if the folder has it, which spares its download.
func (u *modelScopeUpdate) stat(ctx context.Context, revision, name string) (remoteFile, error) {
	file, err := u.statOnce(ctx, revision, name)
	if err != nil || !u.matches(ctx, file) {
		return file, err
	}
	return file, replace(filepath.Join(u.staging().snapshot(stagedCommit), name), func(temp string) error {
		return os.Symlink(u.path(name), temp)
	})
}

// run downloads what the folder lacks, and moves it in. The caller holds the repository's lock.
func (u *modelScopeUpdate) run(ctx context.Context) error {
	staged := *u.repo
	staged.cache, staged.remote = u.staging(), u
	if _, listed := u.files[tokenizerFile]; listed && staged.cache.part == ModelOnly && exists(u.path(tokenizerFile)) {
		staged.cache.part = Whole // The folder's tokenizer must stay of the same version as its weights.
	}
	// An earlier attempt's blobs are of use, but its links may be of another version.
	if err := os.RemoveAll(staged.cache.snapshots); err != nil {
		return err
	}
	first, err := staged.statFirst(ctx, false)
	if err != nil {
		return err
	}
	if err := staged.update(ctx, first); err != nil {
		return err
	}
	if err := u.publish(staged.cache); err != nil || !staged.cache.part.hasCheckpoint() {
		return err // The staging cache may hold weights that another command began.
	}
	return os.RemoveAll(filepath.Dir(staged.cache.dir))
}

// publish moves the downloaded files into the folder. The old files all leave
// before the new ones arrive, so even after a crash it does not hold two versions.
func (u *modelScopeUpdate) publish(staging cache) error {
	var arriving []string
	for _, name := range staging.wanted(stagedCommit) {
		hash := u.files[name].hash
		if staging.has(stagedCommit, name) && exists(staging.blob(hash)) && u.recordedHash(name) != hash && !slices.Contains(arriving, name) {
			arriving = append(arriving, name)
		}
	}
	var leaving []string
	for _, name := range slices.Backward(slices.Concat(u.repo.cache.wanted(u.snapshot()), arriving)) {
		if (u.isWithdrawn(name) || slices.Contains(arriving, name) && exists(u.path(name))) && !slices.Contains(leaving, name) {
			leaving = append(leaving, name)
		}
	}
	model := u.repo.cache
	model.part = ModelOnly
	if !staging.part.hasCheckpoint() && len(leaving) > 0 && model.usable(u.snapshot()) {
		return fmt.Errorf("the tokenizer of %s has changed, and shares a folder with its model; update both with `belay models pull`", u.repo.name)
	}
	for _, name := range leaving {
		if err := u.retire(name); err != nil {
			return err
		}
	}
	moved := map[string]string{} // Files of equal content have one blob.
	for _, name := range arriving {
		hash := u.files[name].hash
		err := replace(u.path(name), func(temp string) error {
			if twin, ok := moved[hash]; ok {
				return copyFile(twin, temp)
			}
			return os.Rename(staging.blob(hash), temp)
		})
		if err != nil {
			return err
		}
		moved[hash] = u.path(name)
		if err := writeFile(u.record(name), hash+" "+stamp(u.path(name))); err != nil {
			return err
		}
	}
	return nil
}

// retire takes a file out of use. Unless it is known to have come from the hub
// or to be damaged, it may be the user's work, and is kept under another name.
func (u *modelScopeUpdate) retire(name string) (err error) {
	path := u.path(name)
	if u.recordedHash(name) != "" || isWeights(name) && seemsTruncated(path) {
		err = os.Remove(path)
	} else {
		// The private folder keeps it away from whatever reads the model.
		kept := filepath.Join(u.private, "replaced", time.Now().Format("20060102T150405.000"), name)
		u.repo.logger.Warn("a file in the cache is not the hub's; setting it aside", "file", path, "kept", kept)
		if err = os.MkdirAll(filepath.Dir(kept), 0o777); err == nil {
			err = os.Rename(path, kept)
		}
	}
	if err == nil {
		err = os.Remove(u.record(name))
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func copyFile(from, to string) error {
	source, err := os.Open(from)
	if err != nil {
		return err
	}
	defer func() { _ = source.Close() }()
	target, err := os.Create(to)
	if err != nil {
		return err
	}
	_, err = io.Copy(target, source)
	return errors.Join(err, target.Close())
}
