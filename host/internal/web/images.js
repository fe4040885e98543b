// The images that wait to go with the next message. Each is a name and a data URL.

// Every request repeats the conversation's images, and its body is limited, so a larger file is scaled down.
const largestPlainFile = 2 << 20;
const scaledEdge = 2048;
const plainTypes = ["image/png", "image/jpeg", "image/webp", "image/gif"];

// No message is sent while one of its images is still being read.
let filesInReading = 0;

const picture = ({ name, url }) => element("img", { src: url, alt: name });

function thumbnail(image) {
  const button = element("button", { type: "button", title: `Remove ${image.name}`, ariaLabel: `Remove ${image.name}` }, picture(image));
  button.addEventListener("click", () => {
    button.remove();
    $("prompt").focus();
  });
  return button;
}

function takeAttached() {
  const images = [...$("attached").querySelectorAll("img")].map(({ alt, src }) => ({ name: alt, url: src }));
  $("attached").replaceChildren();
  return images;
}

// contentOf puts the images first, as models are trained to see them.
function contentOf(images, text) {
  if (!images.length) return text;
  return [...images.map(({ url }) => ({ type: "image_url", image_url: { url } })), ...(text ? [{ type: "text", text }] : [])];
}

// dataURL throws if the browser cannot decode the file.
async function dataURL(file) {
  const bitmap = await createImageBitmap(file);
  if (file.size <= largestPlainFile && plainTypes.includes(file.type)) {
    return new Promise((resolve, onerror) => {
      Object.assign(new FileReader(), { onload: ({ target }) => resolve(target.result), onerror }).readAsDataURL(file);
    });
  }
  const scale = Math.min(1, scaledEdge / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((edge) => Math.max(1, Math.round(edge * scale)));
  const pen = Object.assign(element("canvas", { width, height }).getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, width, height);
  pen.drawImage(bitmap, 0, 0, width, height);
  return pen.canvas.toDataURL("image/jpeg", 0.9);
}

async function attach(...files) {
  $("error").textContent = "";
  $("prompt").focus();
  filesInReading++;
  for (const file of files) {
    try {
      $("attached").append(thumbnail({ name: file.name, url: await dataURL(file) }));
    } catch {
      $("error").textContent = `${file.name} cannot be read as an image. Attach PNG, JPEG, WebP or GIF.`;
    }
  }
  filesInReading--;
}

$("attach").addEventListener("click", () => $("files").click());
$("files").addEventListener("change", () => {
  attach(...$("files").files);
  $("files").value = "";
});

// Left to itself, a browser opens a dropped file in place of the page, and the conversation is lost.
function receiveFiles(event, transfer) {
  if (!transfer.types.includes("Files")) return;
  event.preventDefault();
  if (event.type === "dragover") return;
  if ($("attach").hidden) $("error").textContent = "This model takes no images.";
  else attach(...transfer.files);
}

for (const type of ["dragover", "drop"]) document.addEventListener(type, (event) => receiveFiles(event, event.dataTransfer));
$("prompt").addEventListener("paste", (event) => {
  // A word processor copies a picture of the selection along with its text, and the text is what is meant.
  if (!(event.clipboardData.types.includes("text/html") && event.clipboardData.getData("text/plain"))) receiveFiles(event, event.clipboardData);
});
