// One excerpt plays at a time. A line follows it over the spectrogram, and a click there plays from that point.
for (const card of document.querySelectorAll(".error:has(audio)")) {
  const audio = card.querySelector("audio");
  const playhead = card.querySelector(".playhead");
  const follow = () => {
    playhead.style.left = `${(100 * audio.currentTime) / audio.duration}%`;
    playhead.hidden = audio.ended;
    if (!audio.paused) requestAnimationFrame(follow);
  };
  audio.addEventListener("play", () => {
    for (const other of document.querySelectorAll("audio")) if (other !== audio) other.pause();
    follow();
  });
  card.querySelector(".spectrogram").addEventListener("click", (click) => {
    const box = click.currentTarget.getBoundingClientRect();
    if (audio.duration) audio.currentTime = (audio.duration * (click.clientX - box.left)) / box.width;
    audio.play();
  });
}
