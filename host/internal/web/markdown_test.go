//go:build browser

package web_test

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/belay-engine/belay/host/internal/apitest"
)

// render is a function that returns the HTML of a text written in pieces of a size.
const render = `((text, size) => {
	const root = document.createElement("div"), view = new Markdown(root);
	for (let i = 0; i < text.length; i += size) view.write(text.slice(i, i + size));
	view.end();
	return root.innerHTML;
})`

func TestPageRendersMarkdown(t *testing.T) {
	b := open(t, apitest.Start(t, apitest.Options{}).URL)
	noise := regexp.MustCompile(` (dir|title|target|rel)="[^"]*"| style=""|<span[^>]*>|</span>`)
	for _, c := range [][2]string{
		{"*a **b** c* **d *e*** ***f*** ~~g~~ _h_", "<p><em>a <strong>b</strong> c</em> <strong>d <em>e</em></strong> <strong><em>f</em></strong> <del>g</del> <em>h</em></p>"},
		{`snake_case_name, 2 * 3 * 4, 2*3*4, \*a\*, \(x\), **open`, `<p>snake_case_name, 2 * 3 * 4, 2*3*4, *a*, \(x\), **open</p>`},
		{"这是**重点**。`*<b>*` ``a`b``", "<p>这是<strong>重点</strong>。<code>*&lt;b&gt;*</code> <code>a`b</code></p>"},
		{"# A\r\n#b\r\n\r\n---", "<h2>A</h2><p>#b</p><hr>"},
		{"[a](https://a.example/b_(c)) (http://a.example/d).", `<p><a href="https://a.example/b_(c)">a</a> (<a href="http://a.example/d">http://a.example/d</a>).</p>`},
		{"[a](javascript:alert(1)) [b](data:text/html,c) [d](//a.example) [e](/metrics)", "<p>[a](javascript:alert(1)) [b](data:text/html,c) [d](//a.example) [e](/metrics)</p>"},
		{"![cat](https://a.example/cat.png)", `<p><a href="https://a.example/cat.png">cat</a></p>`},
		{"3. a\n  - b\n\n4. c\n\nd", `<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol><p>d</p>`},
		{"> a\n> - b\n\nc", "<blockquote><p>a</p><ul><li><p>b</p></li></ul></blockquote><p>c</p>"},
		{"````md\n```\n  # <i>\n````\na", "<pre><code>```\n</code><code>  # &lt;i&gt;\n</code></pre><p>a</p>"},
		{"- a\n  ```\n  b\nc\n  ```", "<ul><li><p>a</p><pre><code>b\n</code><code>c\n</code></pre></li></ul>"},
		{"|a|b|\n|-|-:|\n|c\\|d|e|", `<table><tr><th>a</th><th>b</th></tr><tr><td>c|d</td><td style="text-align: right;">e</td></tr></table>`},
		{"|a|\n|b|\n|-|", "<table><tr><th>a</th></tr><tr><td>b</td></tr><tr><td>-</td></tr></table>"},
		{strings.Repeat("a ", 2500) + "*b*", "<p>" + strings.Repeat("a ", 2500) + "<em>b</em></p>"},
	} {
		for _, size := range []int{1, 3, 10000} {
			assert.Equal(t, c[1], noise.ReplaceAllString(b.eval(fmt.Sprintf("%s(%q, %d)", render, c[0], size)), ""), "in pieces of %d", size)
		}
	}
}

// The work is counted in characters made into nodes, which unlike time does not depend on the machine.
func TestPageRendersALongReplyInLinearWork(t *testing.T) {
	b := open(t, apitest.Start(t, apitest.Options{}).URL)
	for _, c := range [][2]string{{"", "Some **text**.\n"}, {"```\n", "x = 1\n"}, {"", "- item\n"}, {"", "| a | b |\n"}, {"", "one *endless line "}} {
		assert.Equal(t, "true", b.eval(fmt.Sprintf(`((start, unit) => {
			const work = (repeats) => {
				const root = document.createElement("div"), view = new Markdown(root), changes = new MutationObserver(() => {});
				changes.observe(root, { childList: true, subtree: true });
				view.write(start);
				let total = 0;
				for (let i = 0; i < repeats; i++) {
					view.write(unit);
					for (const change of changes.takeRecords()) for (const node of change.addedNodes) total += node.textContent.length;
				}
				return total;
			};
			const short = work(500), long = work(2000);
			return long > short && long < 4.1 * short || [short, long];
		})(%q, %q)`, c[0], c[1])), c)
	}
}
