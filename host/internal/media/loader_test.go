package media

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host/internal/budget"
)

func TestADataURLIsReadHoweverItWasEncoded(t *testing.T) {
	l, err := NewLoader(nil, "")
	require.NoError(t, err)
	for _, address := range []string{
		"data:image/png;base64,+/+/YQ==", "data:image/png;base64,+/+/YQ", "data:;base64,-_-_YQ==", " DATA:image/jpg;name=a;BASE64,+/+/\r\nYQ==\n",
		"data:application/octet-stream;base64,%2B%2F%2B%2FYQ%3D%3D",
	} {
		b := budget.New(1 << 20)
		ctx, _ := b.Open(t.Context())
		data, err := l.Read(ctx, address)
		require.NoError(t, err, address)
		assert.Equal(t, "\xfb\xff\xbfa", string(data))
		assert.EqualValues(t, 4, b.Used())
	}
	for address, want := range map[string]string{
		"data:image/png,abc": "must have the form", "data:image/png;base64": "must have the form", "data:;base64,b'YQ=='": "not base64",
		"iVBORw0KGgo": "must begin with data:", "cat.png": "must begin with data:", "": "must begin with data:",
	} {
		_, err := l.Read(t.Context(), address)
		assert.ErrorContains(t, err, want)
	}
}

// recorder notes each request, and lets only those for the test's own server out.
type recorder struct {
	server *httptest.Server
	hosts  []string
}

func (r *recorder) RoundTrip(request *http.Request) (*http.Response, error) {
	r.hosts = append(r.hosts, request.URL.Host)
	if request.URL.Host != r.server.Listener.Addr().String() {
		return nil, errors.New("this is not the test's server")
	}
	return r.server.Client().Transport.RoundTrip(request)
}

// serve returns a loader that allows only a new server, whose /to?URL redirects.
func serve(t *testing.T) (*Loader, *recorder) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/image":
			_, _ = io.WriteString(w, "pixels"+r.Referer())
		case "/to":
			http.Redirect(w, r, r.URL.RawQuery, http.StatusFound)
		case "/loop":
			http.Redirect(w, r, "/loop", http.StatusFound)
		case "/huge":
			w.Header().Set("Content-Length", "99999999")
		case "/endless":
			for err := error(nil); err == nil; {
				_, err = w.Write(make([]byte, 1<<20))
			}
		case "/stall":
			_ = http.NewResponseController(w).Flush()
			<-r.Context().Done()
		default:
			http.NotFound(w, r)
		}
	}))
	t.Cleanup(server.Close)
	l, err := NewLoader([]string{server.Listener.Addr().String()}, "")
	require.NoError(t, err)
	r := &recorder{server: server}
	l.transport = r
	return l, r
}

func TestAHostThatIsNotAllowedIsNeverAsked(t *testing.T) {
	l, r := serve(t)
	_, other := serve(t)
	own := r.server.Listener.Addr().String()
	for _, address := range []string{other.server.URL, "http://" + own + "@" + other.server.Listener.Addr().String(), strings.Replace(r.server.URL, "127.0.0.1", "localhost", 1)} {
		r.hosts = nil
		_, err := l.Read(t.Context(), address+"/image")
		assert.ErrorContains(t, err, "is not in --allowed-media-domains")
		assert.Empty(t, r.hosts)
		_, err = l.Read(t.Context(), r.server.URL+"/to?"+address+"/image")
		assert.ErrorContains(t, err, "is not in --allowed-media-domains")
		assert.Equal(t, []string{own}, r.hosts)
	}
	_, err := l.Read(t.Context(), r.server.URL+"/to?file://"+t.TempDir())
	assert.ErrorContains(t, err, "not http or https")

	byDefault, err := NewLoader(nil, "")
	require.NoError(t, err)
	byDefault.transport, r.hosts = r, nil
	_, err = byDefault.Read(t.Context(), r.server.URL+"/image")
	assert.ErrorContains(t, err, "is not in --allowed-media-domains")
	assert.Empty(t, r.hosts)
}

func TestADomainIsOneWholeHost(t *testing.T) {
	l, err := NewLoader([]string{"A.test", "b.test:443"}, "")
	require.NoError(t, err)
	for address, want := range map[string]bool{
		"http://a.TEST": true, "https://a.test:8": true, "https://b.test": true,
		"http://b.test": false, "http://x.a.test": false, "http://xa.test": false, "http://a.test.x.test": false,
	} {
		// The request is only parsed, and never sent.
		assert.Equal(t, want, l.check(httptest.NewRequest(http.MethodGet, address, nil).URL) == nil, address)
	}
	for _, domain := range []string{"", "*", "*.a.test", "https://a.test", "a.test/x", "a.test,b.test"} {
		_, err := NewLoader([]string{domain}, "")
		assert.ErrorContains(t, err, "--allowed-media-domains", domain)
	}
}

func TestADownloadIsBounded(t *testing.T) {
	l, r := serve(t)
	b := budget.New(1 << 20)
	ctx, _ := b.Open(t.Context())
	data, err := l.Read(ctx, r.server.URL+"/to?/image")
	require.NoError(t, err)
	assert.Equal(t, "pixels", string(data))
	assert.EqualValues(t, len(data), b.Used())
	_, err = l.Read(ctx, r.server.URL+"/endless")
	assert.ErrorIs(t, err, budget.ErrTooLarge)

	for path, want := range map[string]string{"/missing": "404 Not Found", "/loop": "more than 5 redirects", "/huge": "32 MiB", "/endless": "32 MiB"} {
		_, err := l.Read(t.Context(), r.server.URL+path+"?signature")
		require.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "signature")
	}
	leaving, cancel := context.WithCancel(t.Context())
	time.AfterFunc(10*time.Millisecond, cancel)
	_, err = l.Read(leaving, r.server.URL+"/stall")
	assert.ErrorIs(t, err, context.Canceled)
	l.timeout = 20 * time.Millisecond
	_, err = l.Read(t.Context(), r.server.URL+"/stall")
	assert.ErrorContains(t, err, "took more than 20ms")
}

func TestOnlyRegularFilesUnderTheFolderAreRead(t *testing.T) {
	top := t.TempDir()
	in := func(name string) string { return filepath.Join(top, name) }
	require.NoError(t, errors.Join(
		os.MkdirAll(in("media/sub"), 0o700), os.Mkdir(in("media2"), 0o700), os.Symlink("media", in("alias")),
		os.WriteFile(in("media/sub/a b"), []byte("inside"), 0o600), os.WriteFile(in("media2/x"), []byte("outside"), 0o600),
		os.Symlink("sub/a b", in("media/near")), os.Symlink("../media2/x", in("media/far")), os.Symlink(in("media2"), in("media/door")),
		syscall.Mkfifo(in("media/pipe"), 0o600), os.WriteFile(in("media/huge"), nil, 0o600), os.Truncate(in("media/huge"), MaxBytes+1),
	))
	l, err := NewLoader(nil, in("alias"))
	require.NoError(t, err)
	for _, name := range []string{"media/sub/a%20b", "alias/sub/a b", "media/near", "media/sub/../near"} {
		data, err := l.Read(t.Context(), "file://"+top+"/"+name)
		require.NoError(t, err, name)
		assert.Equal(t, "inside", string(data))
	}
	for name, want := range map[string]string{
		"media2/x": "is not under", "media2/missing": "is not under", "media/../media2/x": "is not under", "media/%2e%2e/media2/x": "is not under",
		"media/far": "escapes", "media/door/x": "escapes", "media/missing": "no such file",
		"media/pipe": "regular file", "media/sub": "regular file", "media/huge": "32 MiB",
	} {
		_, err := l.Read(t.Context(), "file://"+top+"/"+name)
		assert.ErrorContains(t, err, want, name)
	}
	_, err = l.Read(t.Context(), "file:near")
	assert.ErrorContains(t, err, "absolute path")

	byDefault, err := NewLoader(nil, "")
	require.NoError(t, err)
	_, err = byDefault.Read(t.Context(), "file://"+in("media/near"))
	assert.ErrorContains(t, err, "needs --allowed-local-media-path")
	for _, folder := range []string{"missing", "media2/x"} {
		_, err = NewLoader(nil, in(folder))
		assert.ErrorContains(t, err, "--allowed-local-media-path")
	}
}
