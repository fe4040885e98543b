package gguf

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"regexp"
	"slices"
	"strconv"
)

// File is a model in one GGUF file, or split over several. It keeps nothing open.
// Its errors begin with a path.
type File struct {
	// Paths has each part's file. The first has the metadata.
	Paths []string
	// Tensors lists those of all parts.
	Tensors []Tensor

	metadata     map[string]any
	architecture architecture
}

// IsFile reports whether a model's path names a file, which can only be GGUF, and not a folder.
func IsFile(model string) bool {
	info, err := os.Stat(model)
	return err == nil && !info.IsDir()
}

var partName = regexp.MustCompile(`(?s)^(.*)-\d{5}-of-(00\d{3})(\.(?i:gguf))$`)

// Parts returns the names of all the files of a model, in order, given that of any one.
func Parts(name string) []string {
	match := partName.FindStringSubmatch(name)
	if match == nil || match[2] == "00000" {
		return []string{name}
	}
	count, _ := strconv.Atoi(match[2]) // It is five digits.
	names := make([]string, count)
	for i := range names {
		names[i] = fmt.Sprintf("%s-%05d-of-%s%s", match[1], i+1, match[2], match[3])
	}
	return names
}

// Open reads the headers of the model that path is, or is a part of. It refuses an
// architecture or a type that is not supported.
func Open(path string) (*File, error) { return Read(path, readFile) }

// Read is [Open] for files that are elsewhere, and whose headers read returns. Of the
// result's methods, only [File.Config] needs the files themselves.
func Read(path string, read func(path string) (*Header, error)) (*File, error) {
	f := &File{Paths: Parts(path)}
	seen := map[string]bool{}
	for part, path := range f.Paths {
		h, err := read(path)
		if err == nil {
			err = f.add(part, h, seen)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
	}
	m := f.fields("")
	if want := get(m, "split.tensors.count", int64(len(f.Tensors))); want != int64(len(f.Tensors)) {
		m.fail("the parts have %d tensors, but should have %d; they belong to different models", len(f.Tensors), want)
	}
	return f, f.explain(m.err)
}

func (f *File) add(part int, h *Header, seen map[string]bool) (err error) {
	m := fields{metadata: h.metadata}
	number, count := get(&m, "split.no", int64(0)), max(get(&m, "split.count", int64(1)), 1)
	if m.err != nil || number != int64(part) || count != int64(len(f.Paths)) {
		return cmp.Or(m.err, fmt.Errorf("the file is part %d of %d, so its name must end in -%05[1]d-of-%05[2]d.gguf, beside the other parts", number+1, count))
	}
	if part == 0 {
		f.metadata = h.metadata
		if f.architecture, err = findArchitecture(&m); err != nil {
			return err
		}
	}
	for _, t := range h.tensors {
		if seen[t.Name] {
			return fmt.Errorf("tensor %q is there twice", t.Name)
		}
		t.Part, seen[t.Name] = part, true
		f.Tensors = append(f.Tensors, t)
	}
	return nil
}

func readFile(path string) (h *Header, err error) {
	defer func() {
		if inner, ok := errors.AsType[*fs.PathError](err); ok {
			err = inner.Err // The caller names the file.
		}
	}()
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() { // Opening a pipe could block for ever.
		return nil, errors.New("not a regular file")
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	return ReadHeader(file, info.Size())
}

func (f *File) fields(prefix string) *fields { return &fields{metadata: f.metadata, prefix: prefix} }

func (f *File) tensor(name string) (Tensor, bool) {
	if i := slices.IndexFunc(f.Tensors, func(t Tensor) bool { return t.Name == name }); i >= 0 {
		return f.Tensors[i], true
	}
	return Tensor{}, false
}

func (f *File) hasTensor(name string) bool {
	_, ok := f.tensor(name)
	return ok
}

// explain puts the file's path before an error, if there is one.
func (f *File) explain(err error) error {
	if err != nil {
		return fmt.Errorf("%s: %w", f.Paths[0], err)
	}
	return nil
}
