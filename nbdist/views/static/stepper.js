/* The body of the controls' click handler: `this` is the row of controls. */
const slider = this.querySelector("input");
const play = this.querySelector("[value=play]");
const slides = this.nextElementSibling.children;
const go = (index) => {
  slider.value = index;
  [...slides].forEach((slide, at) => slide.classList.toggle("nbd-now", at == slider.value));
};
const pause = () => {
  clearInterval(this.timer);
  this.timer = 0;
  play.textContent = "Play";
};
const playing = this.timer;
pause();
if (event.target == slider) go(slider.value);
else if (event.target != play) go(+slider.value + +(event.target.value || 0));
else if (!playing) {
  if (slider.value == slider.max) go(0);
  play.textContent = "Pause";
  this.timer = setInterval(() => {
    go(+slider.value + 1);
    if (slider.value == slider.max) pause();
  }, 1200);
}
