package hub

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// Cached is a model's folder in a hub's cache, whichever program wrote it.
type Cached struct {
	Name string `json:"name"`
	Hub  Hub    `json:"hub"`
	Dir  string `json:"path"`
	// Bytes counts every revision, and unfinished downloads.
	Bytes int64 `json:"bytes"`
	// Modified is the time of the newest file.
	Modified time.Time `json:"modified"`
	// Complete says that some revision has a config, a tokenizer and whole safetensors weights,
	// or a whole GGUF model.
	Complete bool `json:"complete"`
}

// List returns the models in both hubs' caches, by name. getenv may be nil.
func List(getenv func(string) string) ([]Cached, error) {
	var models []Cached
	var unset []error
	for _, hub := range []Hub{HuggingFace, ModelScope} {
		root, err := variables(getenv).cacheDir(hub)
		if err != nil {
			unset = append(unset, err) // Without HOME, a service may have set only its own hub's folder.
			continue
		}
		found, err := scan(hub, root)
		if err != nil {
			return nil, err
		}
		models = append(models, found...)
	}
	if len(unset) == 2 {
		return nil, unset[0]
	}
	for i := range models {
		models[i].measure()
	}
	slices.SortStableFunc(models, func(a, b Cached) int { return strings.Compare(strings.ToLower(a.Name), strings.ToLower(b.Name)) })
	return models, nil
}

// scan finds the models of one cache, but does not measure them.
func scan(hub Hub, root string) (models []Cached, err error) {
	subfolders := func(dir string) (names []string) {
		entries, readErr := os.ReadDir(dir)
		if readErr != nil && !errors.Is(readErr, fs.ErrNotExist) {
			err = cmp.Or(err, fmt.Errorf("cannot read the model cache: %w", readErr))
		}
		for _, entry := range entries {
			if info, err := os.Stat(filepath.Join(dir, entry.Name())); err == nil && info.IsDir() {
				names = append(names, entry.Name())
			}
		}
		return names
	}
	add := func(name, dir string) {
		if validRepoName(name) {
			models = append(models, Cached{Name: name, Hub: hub, Dir: dir})
		}
	}
	if hub == HuggingFace {
		for _, folder := range subfolders(root) {
			if name, ok := strings.CutPrefix(folder, "models--"); ok {
				add(strings.ReplaceAll(name, "--", "/"), filepath.Join(root, folder))
			}
		}
		return models, err
	}
	for _, root := range (modelScopeCache{root: root}).oldRoots() {
		dir := filepath.Join(root, "models")
		for _, folder := range subfolders(dir) {
			if strings.Contains(folder, "--") {
				add(strings.ReplaceAll(folder, "--", "/"), filepath.Join(dir, folder))
				continue
			}
			for _, name := range subfolders(filepath.Join(dir, folder)) {
				if !strings.Contains(name, ".") { // The old client links the name with dots to the one without.
					add(folder+"/"+strings.ReplaceAll(name, "___", "."), filepath.Join(dir, folder, name))
				}
			}
		}
	}
	return models, err
}

// measure fills in what the model's files tell. Those that vanish meanwhile do not count.
func (m *Cached) measure() {
	counted := map[string]bool{}
	// The final separator follows a folder that is itself a link.
	_ = filepath.WalkDir(m.Dir+string(filepath.Separator), func(path string, _ fs.DirEntry, _ error) error {
		target, _ := filepath.EvalSymlinks(path)
		if info, err := os.Stat(target); err == nil && info.Mode().IsRegular() && !counted[target] {
			counted[target] = true
			m.Bytes += info.Size()
			if info.ModTime().After(m.Modified) {
				m.Modified = info.ModTime()
			}
		}
		if dir, name := filepath.Dir(path), filepath.Base(path); !m.Complete && (name == configFile || isGGUF(name)) && !strings.Contains(dir[len(m.Dir):], privateDir) {
			c, snapshot := cache{snapshots: filepath.Dir(dir)}, filepath.Base(dir)
			if isGGUF(name) {
				c.part, c.choice = ggufOnly, name
			}
			m.Complete = c.usable(snapshot) && c.firstTruncated(snapshot) == ""
		}
		return nil
	})
}

// Remove deletes every revision of one model from one hub's cache, and returns
// what it deleted. It refuses a model that Belay or the hub's own client is
// downloading. Of opts it reads Hub and Getenv.
func Remove(name string, opts Options) ([]Cached, error) {
	vars := variables(opts.Getenv)
	hub, err := vars.hub(opts.Hub)
	if err != nil {
		return nil, err
	}
	root, err := vars.cacheDir(hub)
	if err != nil {
		return nil, err
	}
	// A path is never built from the name, so only what List shows can be removed.
	models, err := scan(hub, root)
	if err != nil {
		return nil, err
	}
	if models = slices.DeleteFunc(models, func(m Cached) bool { return m.Name != name }); len(models) == 0 {
		return nil, explainAbsence(name, hub, root, vars)
	}
	var dirs []string
	for i, m := range models {
		if target, err := os.Readlink(m.Dir); err == nil {
			return nil, fmt.Errorf("%s is a link to %s, which may be more than a cache; remove it yourself", m.Dir, target)
		}
		models[i].measure()
		dirs = append(dirs, m.Dir)
	}
	for _, path := range downloadLocks(hub, root, name, dirs) {
		lock, err := newLock(path)
		if err != nil {
			return nil, fmt.Errorf("cannot remove %s: %w", name, err)
		}
		if locked, err := lock.TryLock(); err != nil {
			return nil, fmt.Errorf("cannot remove %s: %w", name, err)
		} else if !locked {
			return nil, fmt.Errorf("%s is being downloaded; stop that download, or wait for it", name)
		}
		defer func() { _ = lock.Unlock() }()
	}
	for i, m := range models {
		if err := m.remove(); err != nil {
			return models[:i], fmt.Errorf("cannot remove %s: %w", name, err)
		}
	}
	return models, nil
}

func explainAbsence(name string, hub Hub, root string, vars variables) error {
	other := ModelScope
	if hub == ModelScope {
		other = HuggingFace
	}
	if dir, err := vars.cacheDir(other); err == nil {
		models, _ := scan(other, dir) // This only improves the message.
		if slices.ContainsFunc(models, func(m Cached) bool { return m.Name == name }) {
			return fmt.Errorf("%s is in the cache of %s, not of %s; add --hub %[2]s", name, other, hub)
		}
	}
	return fmt.Errorf("%q is not in the cache at %s; `belay models list` shows the names", name, root)
}

// downloadLocks returns Belay's lock on a model, and those of the hub's client that exist.
func downloadLocks(hub Hub, root, name string, dirs []string) []string {
	var own string
	var others []string
	if hub == ModelScope {
		c := modelScopeCache{root: root, repo: name}
		own, others = c.repositoryLock(root), c.clientLocks(dirs)
	} else {
		c := newCache(root, name, Whole)
		entries, _ := os.ReadDir(c.locks) // If it is unreadable, so is Belay's own lock.
		for _, entry := range entries {
			others = append(others, filepath.Join(c.locks, entry.Name()))
		}
		own = c.repositoryLock()
	}
	slices.Sort(others)
	return append([]string{own}, slices.DeleteFunc(slices.Compact(others), func(path string) bool { return path == own || !exists(path) })...)
}

// remove renames the folder first, so that an interruption leaves nothing that
// passes for the model. List shows the remains, under the new name.
func (m Cached) remove() error {
	doomed := m.Dir + "-removed-" + rand.Text()[:6]
	if err := os.Rename(m.Dir, doomed); err != nil {
		return err
	}
	if m.Hub != ModelScope || strings.Contains(filepath.Base(m.Dir), "--") {
		return os.RemoveAll(doomed)
	}
	// ModelScope's old client also leaves a link under the model's real name, and unfinished files.
	models := filepath.Dir(filepath.Dir(m.Dir))
	alias := filepath.Join(models, m.Name)
	if target, err := os.Readlink(alias); err == nil && filepath.Base(target) == filepath.Base(m.Dir) && !exists(alias) {
		_ = os.Remove(alias) // A dangling link does no harm.
	}
	return errors.Join(os.RemoveAll(doomed), os.RemoveAll(filepath.Join(models, "._____temp", m.Name)))
}
