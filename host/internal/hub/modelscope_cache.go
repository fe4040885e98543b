package hub

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"
)

// privateDir holds what only Belay keeps in a ModelScope cache.
const privateDir = ".belay"

// modelScopeCache is one repository's part of ModelScope's cache, which holds
// plain files. Its client prefers the old layout where it finds one.
//
//	models/owner--name/snapshots/<revision>/<file>   since modelscope 1.38
//	[hub/]models/owner/name/<file>                   before; each "." in name is "___"
//	.lock/file_<digest>.lock                         held while a file is downloaded
//	[hub/].lock/owner___name                         the old client's lock, and Belay's
//
// Belay adds a folder to the model's own:
//
//	.belay/<revision>/staging/          a Hugging Face cache of the download in progress
//	.belay/<revision>/verified/<file>   the file's hash, size and time when it was last checked
//	.belay/<revision>/replaced/<time>/  files that an update replaced, and that may have been edited
type modelScopeCache struct{ root, repo string }

func (c modelScopeCache) dir() string {
	return filepath.Join(c.root, "models", strings.ReplaceAll(c.repo, "/", "--"))
}

// oldRoots returns the two places where the old client may have had its cache.
func (c modelScopeCache) oldRoots() []string { return []string{c.root, filepath.Join(c.root, "hub")} }

func (c modelScopeCache) oldDir(root string) string {
	owner, name, _ := strings.Cut(c.repo, "/")
	return filepath.Join(root, "models", owner, strings.ReplaceAll(name, ".", "___"))
}

// locate returns the model's folder, and that of a revision's files. The old
// layout has no room for a second revision, so it stands for the default branch.
func (c modelScopeCache) locate(revision string) (dir, snapshot string) {
	for _, root := range c.oldRoots() {
		dir := c.oldDir(root)
		if entries, _ := os.ReadDir(dir); len(entries) > 0 && revision == ModelScope.conventions().branch {
			return dir, dir
		}
	}
	return c.dir(), filepath.Join(c.dir(), "snapshots", revision)
}

func privateFolder(dir, revision string) string {
	return filepath.Join(dir, privateDir, url.PathEscape(revision))
}

func (c modelScopeCache) repositoryLock(root string) string {
	return filepath.Join(root, ".lock", strings.ReplaceAll(c.repo, "/", "___"))
}

func (c modelScopeCache) fileLock(name string) string {
	key := strings.Join([]string{"modelscope-hub-download-lock-v2", "file", "model", c.repo, name}, "\x00")
	return filepath.Join(c.root, ".lock", fmt.Sprintf("file_%x.lock", sha256.Sum256([]byte(key))))
}

// partialPattern matches the endings of the files that ModelScope's client is still writing.
var partialPattern = regexp.MustCompile(`(\.incomplete|\.parallel_tmp|_\d+_\d+)$`)

// clientLocks returns the lock files by which ModelScope's client may be guarding a download into dirs.
func (c modelScopeCache) clientLocks(dirs []string) []string {
	locks := []string{c.repositoryLock(c.oldRoots()[1])}
	for _, dir := range dirs {
		_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error { // What is unreadable cannot be removed either.
			// A revision may hold slashes, so any ending of the path may be the file's name.
			name := partialPattern.ReplaceAllString(strings.TrimPrefix(path, dir), "")
			for strings.Contains(name, "/") {
				_, name, _ = strings.Cut(name, "/")
				locks = append(locks, c.fileLock(name))
			}
			return nil
		})
	}
	return locks
}
